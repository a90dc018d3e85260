"""Tells the shm-tensor command from a program that imports the package."""

import os
import sys


def started_as_command() -> bool:
    argv = sys.argv or [""]
    if argv[0] == "-m":  # What it is while Python imports the package of `python -m`.
        return sys.orig_argv[-len(argv)] in ("shm_tensor", "-mshm_tensor")
    return os.path.basename(argv[0]) == "shm-tensor"
