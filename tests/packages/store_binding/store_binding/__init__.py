from . import _torch_guard  # noqa: F401

# isort: split
from ._C import add

__all__ = ["add"]
