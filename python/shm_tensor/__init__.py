"""Moves tensors between ranks through shared memory, CUDA IPC and RDMA."""

import importlib
import importlib.util
import traceback
from typing import TYPE_CHECKING

from .errors import IntegrityError, PeerLost, ShmTensorError, Timeout

if TYPE_CHECKING:
    from . import megatron, pipeline
    from ._checks.launch import init_distributed
    from ._native.dumps import dump
    from .channel import Channel, Work, channels, connect

__all__ = [
    "Channel",
    "IntegrityError",
    "PeerLost",
    "ShmTensorError",
    "Timeout",
    "Work",
    "channels",
    "connect",
    "dump",
    "init_distributed",
    "megatron",
    "pipeline",
]

# Loaded on first use, so that the checks work without the compiled module.
_LAZY_NAMES = {
    "Channel": ".channel",
    "Work": ".channel",
    "channels": ".channel",
    "connect": ".channel",
    "dump": "._native.dumps",
    "init_distributed": "._checks.launch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("channel", "megatron", "pipeline"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _attach_to_torch() -> None:
    """Loads the compiled module if there is one, and registers the backend."""
    if importlib.util.find_spec("._C", __name__) is not None:
        importlib.import_module(".channel", __name__)
    from ._backend import register_backend

    register_backend()


def _is_imported_by_runpy() -> bool:
    """Whether the package is being imported by `python -m`, and not by an import statement."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    machinery = ("importlib", "_frozen_importlib", __name__)
    return (
        next((name for name in callers if name.partition(".")[0] not in machinery), "") == "runpy"
    )


# The commands load what they need themselves: doctor reports on a build that does not fit.
if not _is_imported_by_runpy():
    _attach_to_torch()
