"""Applies the launcher's patches to this process, and to each that multiprocessing starts."""

import ctypes
import functools
import multiprocessing.spawn
import sys
from typing import Any

from .._checks.launch import check_every_init
from ..errors import ShmTensorError
from . import _schedule, p2p
from ._import_hook import after_import

_CHECKPOINT_MODULE = "megatron.core.dist_checkpointing.strategies.torch"


def patch_process(pipeline_patched: ctypes.c_bool) -> None:
    """Checks later launches, and patches Megatron's modules as they are imported.

    Importing Megatron here could pick another copy than the script will. `pipeline_patched` is
    a flag in shared memory, which any process of the family sets.
    """

    def patch_pipeline() -> None:
        p2p.enable()
        pipeline_patched.value = True

    check_every_init()
    after_import(p2p.MODULE, patch_pipeline)
    # `schedules` imports the module above, so it is only half loaded when that one is patched.
    after_import(_schedule.MODULE, _schedule.watch_schedules)
    after_import(_CHECKPOINT_MODULE, _patch_checkpointing)
    _patch_spawned_children(pipeline_patched)


def _patch_checkpointing() -> None:
    from .checkpointing import patch_checkpointing  # Slow to import.

    try:
        patch_checkpointing()
    except ShmTensorError as error:  # The script may never save.
        print(f"shm_tensor.megatron: checkpointing is not patched: {error}", file=sys.stderr)


def _patch_spawned_children(pipeline_patched: ctypes.c_bool) -> None:
    """Patches the children of `spawn` and `forkserver`. Those of `fork` inherit the patches.

    Such a child unpickles its preparation data before it imports the script, and ignores entries
    that it does not know.
    """
    original = multiprocessing.spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**original(name), "shm_tensor": _PatchWhenUnpickled(pipeline_patched)}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


class _PatchWhenUnpickled:
    def __init__(self, pipeline_patched: ctypes.c_bool) -> None:
        self._pipeline_patched = pipeline_patched

    def __reduce__(self) -> tuple[Any, ...]:
        return patch_process, (self._pipeline_patched,)
