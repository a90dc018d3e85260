"""The functions that the native code calls for torch.cuda and for the build's stamp."""

import functools
import warnings

import torch

from .._settings import log
from .stamp import read_stamp


@functools.cache
def _has_gpu() -> bool:
    if torch.cuda.is_available():
        return True
    warnings.warn(
        "this rank has no GPU, so CUDA tensors sent to it arrive on the CPU", stacklevel=2
    )
    return False


def receiving_device(known: int) -> int:
    """Returns the GPU that a received CUDA tensor belongs on, or -1 without one.

    That is the current device, unless it has no context yet. Then it is probably just a new
    thread's default of 0, and `known`, the channel's GPU, is used.
    """
    if not _has_gpu():
        return -1
    current = torch.cuda.current_device()
    is_used = vars(torch._C)["_cuda_hasPrimaryContext"]
    return current if known in (-1, current) or is_used(current) else known


def empty_cache() -> None:
    torch.cuda.empty_cache()


def device_in_use() -> int:
    """Returns this rank's GPU, or -1 if asking would create a CUDA context."""
    in_use = torch.version.cuda is not None and torch.cuda.is_initialized()
    return torch.cuda.current_device() if in_use else -1


def built_for() -> str:
    stamp = read_stamp()
    return (
        f"{' '.join(stamp['cuda']['archs'])}. Add this GPU's to TORCH_CUDA_ARCH_LIST, "
        f"and rebuild: {stamp['rebuild']}"
    )


def why_no_checksum_kernel() -> str:
    stamp = read_stamp()
    return (
        f"verify=True needs CUDA code, and this build has none ({stamp['cuda']['reason']}). "
        f"Rebuild with a toolkit that matches torch: {stamp['rebuild']}"
    )


@functools.cache
def warn_of_staging(reason: str) -> None:
    warnings.warn(
        f"CUDA tensors go through host memory, which is slower than CUDA IPC: {reason}",
        stacklevel=1,
    )


def report_route(title: str, route: str, expects_ipc: bool) -> None:
    log.info("shm_tensor: %s sends CUDA tensors %s", title, "by ipc" if route == "ipc" else route)
    if expects_ipc and route != "ipc":
        warn_of_staging(route.removeprefix("staged: "))
