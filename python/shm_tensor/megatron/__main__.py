"""torchrun ... -m shm_tensor.megatron SCRIPT ARGS: runs an unedited Megatron script."""

import os
import runpy
import sys

from .. import _attach_to_torch
from .._checks.launch import check_every_init
from ..errors import ShmTensorError
from . import enable, patch_checkpointing

_USAGE = "usage: torchrun [OPTIONS] -m shm_tensor.megatron SCRIPT [ARGS...]"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(_USAGE)
    if sys.argv[1] in ("-h", "--help"):
        print(_USAGE)
        return
    sys.argv = sys.argv[1:]
    script = sys.argv[0]
    if not os.path.isfile(script):
        sys.exit(f"shm_tensor.megatron: there is no script {script!r}\n{_USAGE}")
    # As `python SCRIPT` does, and first, since a Megatron-LM checkout has megatron/ beside it.
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    _attach_to_torch()
    try:
        check_every_init()
        enable()
    except ShmTensorError as error:
        sys.exit(f"shm_tensor.megatron: {error}")
    try:
        patch_checkpointing()
    except ShmTensorError as error:  # The script may never save.
        print(f"shm_tensor.megatron: checkpointing is not patched: {error}", file=sys.stderr)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
