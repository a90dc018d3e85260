"""Loads the compiled module, once the guard has accepted this torch."""

from .. import _torch_guard as _torch_guard

# isort: split
from .. import _C, errors
from . import cuda

__all__ = ["_C"]

_C.register_callbacks(errors, cuda)
