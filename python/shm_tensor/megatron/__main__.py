"""torchrun ... -m shm_tensor.megatron [OPTIONS] SCRIPT ARGS: runs an unedited Megatron script."""

import ctypes
import multiprocessing.sharedctypes
import multiprocessing.util
import os
import runpy
import sys

from .. import _attach_to_torch
from .._connect.options import resolve_settings
from .._settings import set_up_logging
from ..errors import ShmTensorError
from . import _command_line, p2p
from ._patching import patch_process


def main() -> None:
    sys.argv, variables = _command_line.parse(sys.argv[1:])
    os.environ.update(variables)
    _set_import_path(sys.argv[0])
    pipeline_patched = multiprocessing.sharedctypes.RawValue(ctypes.c_bool)
    try:
        resolve_settings({})  # Reports a bad variable now, and not in the middle of an import.
        set_up_logging()
        _attach_to_torch()  # A spawned child does this as it imports the package.
        patch_process(pipeline_patched)
    except (ShmTensorError, ValueError) as error:
        sys.exit(f"shm_tensor.megatron: {error}")
    # With a negative priority it runs at exit, after the children are joined, and not in them.
    warning = multiprocessing.util.Finalize(
        None, _warn_unless_patched, (pipeline_patched,), exitpriority=-1
    )
    try:
        # Python makes __file__ absolute too, and scripts find their Megatron by it.
        runpy.run_path(os.path.join(os.getcwd(), sys.argv[0]), run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            warning.cancel()  # It would only distract from the failure.
        if isinstance(error, p2p.UnsupportedMegatron):
            sys.exit(f"shm_tensor.megatron: {error}")
        raise


def _set_import_path(script: str) -> None:
    """Puts the script's folder first on sys.path, as `python SCRIPT` does.

    `python -m` has put the working folder there. That moves to the end, so that a megatron/ in it
    does not hide the one that the script would otherwise import.
    """
    if not getattr(sys.flags, "safe_path", False) and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))


def _warn_unless_patched(pipeline_patched: ctypes.c_bool) -> None:
    if not pipeline_patched.value:
        print(
            f"shm_tensor.megatron: warning: the script never imported {p2p.MODULE}, so no "
            "pipeline ran on shm_tensor. If it starts its ranks as other programs, start those "
            "with -m shm_tensor.megatron",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
