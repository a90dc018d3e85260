"""a * x + y as a torch operator."""

import torch

from . import _torch_guard

# isort: split
from . import _C  # noqa: F401  (registers the operator)


def scaled_add(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:
        _torch_guard.check_device(x.device)
    return torch.ops.scaled_add.scaled_add(a, x, y)
