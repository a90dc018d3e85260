"""The torch.distributed backend "shm_tensor"."""

from typing import Any

import torch.distributed as dist

NAME = "shm_tensor"


def _create_backend(group: Any, options: object) -> Any:
    from .group import _create_group  # Loads the compiled module.

    return _create_group(group, options)


def register_backend() -> None:
    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(
            NAME, _create_backend, extended_api=True, devices=["cpu", "cuda"]
        )
