"""Scales a tensor down to a maximum norm."""

from . import _torch_guard  # noqa: F401

# isort: split
from ._C import clip_norm

__all__ = ["clip_norm"]
