"""Loads the compiled module, once the guard has accepted this torch."""

import atexit

from .. import _torch_guard as _torch_guard

# isort: split
from .. import _C, errors
from . import cuda

__all__ = ["_C", "uninterrupted"]

# `uninterrupted[f, *arguments]` is `f(*arguments)`, except that no signal handler runs before the
# result is returned. So Ctrl-C cannot lose a tensor that has been received.
uninterrupted = _C.uninterrupted

_C.register_callbacks(errors, cuda)
atexit.register(_C.retire_janitor)
