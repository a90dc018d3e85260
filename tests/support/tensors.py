"""Tensors with known bytes, and the devices to try them on."""

import os

import torch

# Asks without starting CUDA, which would break the forked ranks.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
HAS_GPU = torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]

MIB = 1 << 20


def noise(*shape, seed=0, dtype=torch.uint8, device="cpu"):
    """Random bits, NaNs included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    words = torch.empty(-(-size // 8), dtype=torch.int64)
    data = words.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
    data = data.view(torch.uint8)[:size].clone()
    return (data & 1 if dtype == torch.bool else data).view(dtype).reshape(shape).to(device)


def _bytes_of(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = plain.view(torch.uint8) if plain.itemsize == 1 else plain  # Some have no clone().
    return plain.cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_identical(got, sent):
    assert (got.dtype, got.shape, got.device.type) == (sent.dtype, sent.shape, sent.device.type)
    assert got.numel() == 0 or torch.equal(_bytes_of(got), _bytes_of(sent))
