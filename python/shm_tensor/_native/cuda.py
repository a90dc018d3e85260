"""What the native code asks of torch.cuda and of the stamp."""

import functools
import warnings

import torch

from .stamp import read_stamp


@functools.cache
def _has_gpu() -> bool:
    if torch.cuda.is_available():
        return True
    warnings.warn(
        "this rank has no GPU, so CUDA tensors sent to it arrive on the CPU", stacklevel=2
    )
    return False


def current_device() -> int:
    """Where a received CUDA tensor belongs, or -1 without a GPU."""
    return torch.cuda.current_device() if _has_gpu() else -1


def device_in_use() -> int:
    """This rank's GPU, or -1 if asking would create a context."""
    in_use = torch.version.cuda is not None and torch.cuda.is_initialized()
    return torch.cuda.current_device() if in_use else -1


def built_for() -> str:
    stamp = read_stamp()
    return (
        f"{' '.join(stamp['cuda']['archs'])}. Add this GPU's to TORCH_CUDA_ARCH_LIST, "
        f"and rebuild: {stamp['rebuild']}"
    )


@functools.cache
def warn_of_missing_cuda_code() -> str:
    stamp = read_stamp()
    reason = f"shm-tensor was built without CUDA code ({stamp['cuda']['reason']})"
    warnings.warn(
        f"{reason}, so CUDA tensors go through host memory. For CUDA IPC, rebuild with a toolkit "
        f"that matches torch: {stamp['rebuild']}",
        stacklevel=2,
    )
    return reason
