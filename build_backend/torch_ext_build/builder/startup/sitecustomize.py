"""Copied to the front of a build's PYTHONPATH as sitecustomize, which Python imports at start."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

if __name__ == "sitecustomize":
    # This file hides pip's sitecustomize, which isolates the build, or the system's.
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if sys.hexversion >= 0x030A0000:  # a tool of the build may run on an older Python
        importlib.import_module("_torch_ext_build.builder.startup").start()
