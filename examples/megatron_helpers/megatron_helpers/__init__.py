"""Megatron's dataset helpers, compiled at install time instead of by rank 0 at start-up."""

import importlib
import sys


def enable() -> None:
    """Call before importing Megatron, in every process. For megatron-core 0.11 and newer."""
    compiled = importlib.import_module(f"{__name__}.helpers_cpp")
    sys.modules["megatron.core.datasets.helpers_cpp"] = compiled
    # Megatron calls this at start-up, and it runs make even when the module exists.
    utils = importlib.import_module("megatron.core.datasets.utils")
    vars(utils)["compile_helpers"] = lambda: None
