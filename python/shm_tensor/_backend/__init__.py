"""The torch.distributed backend "shm_tensor"."""

import sys
from typing import Any

import torch.distributed as dist

NAME = "shm_tensor"


def _create_backend(group: Any, options: object) -> Any:
    # Imported here, since they load the compiled module.
    from .collectives import create_nccl
    from .group import create_backend
    from .torch_patches import patch_torch

    patch_torch()
    # Torch does not pass the devices, so read them from its frame. With "cpu:shm_tensor,cuda:nccl",
    # a second NCCL backend is not needed.
    config = sys._getframe(1).f_locals.get("backend_config")
    serves_cuda = config is None or config.get_device_backend_map().get("cuda") == NAME
    nccl = create_nccl(group, options) if serves_cuda else None
    ranks = list(group.global_ranks_in_group or range(group.group_size))
    return create_backend(group.store, ranks, group.group_rank, group.timeout, nccl, options)


def register_backend() -> None:
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            NAME, _create_backend, extended_api=True, devices=["cpu", "cuda"]
        )
