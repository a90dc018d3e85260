"""Tensors as the integrations hand them to a channel."""

import torch


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in one dimension.

    As with NCCL and gloo, the two ranks need agree only on the number of elements.
    """
    return tensor.detach().reshape(-1)


def flat_destination(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        raise ValueError("the tensor to receive into must be contiguous")
    return flat(tensor)
