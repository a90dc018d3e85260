"""Shrinks a tensor's values towards zero."""

import torch

from . import _C  # noqa: F401

shrink = torch.ops.softened.shrink
