"""Opens torch.profiler ranges for waits in Python. The native code opens its own."""

import contextlib

import torch

from .extension import _C

_NOTHING = contextlib.nullcontext()


def profiled(
    action: str, peer: int | str, tag: int, label: int, size: int | None
) -> contextlib.AbstractContextManager[object]:
    if not _C.is_profiling():
        return _NOTHING
    name = _C.range_name(action, str(peer), tag, label, -1 if size is None else size)
    return torch.profiler.record_function(name)
