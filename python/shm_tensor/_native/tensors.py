"""Prepares tensors for the torch.distributed backend and for Megatron."""

import torch


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in one dimension.

    As with NCCL and gloo, the two ranks need agree only on the number of elements.
    """
    return tensor.detach().reshape(-1)


def contiguous_destination(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or raises if a flat message cannot be received into it."""
    if not tensor.is_contiguous():
        raise ValueError("the tensor to receive into must be contiguous")
    return tensor
