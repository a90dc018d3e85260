"""Makes the gloo and NCCL backends that a group's collectives go to."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def create_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, options: Any) -> Any:
    """Returns a gloo backend. `options` are the group's `pg_options`, used only if gloo's."""
    gloo: Any = dist.ProcessGroupGloo
    store = dist.PrefixStore("gloo", store)
    if isinstance(options, gloo._Options) and options._devices:
        options._timeout = timeout
        return gloo(store, rank, size, options)
    return gloo(store, rank, size, timeout)


def create_nccl(group: Any, options: Any) -> Any:
    """Returns NCCL's backend, set up as torch sets it up, or None without NCCL or a GPU."""
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return None
    backends: Any = dist.Backend
    if hasattr(distributed_c10d, "_create_nccl_process_group"):  # It may choose another class.
        backends._ensure_backend_registered("nccl")
        is_nccls = isinstance(options, dist.ProcessGroupNCCL.Options)
        return backends._plugins["NCCL"].creator_fn(group, options if is_nccls else None)
    nccl: Any = dist.ProcessGroupNCCL
    if not isinstance(options, nccl.Options):
        options = nccl.Options()
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_name = group.group_id
    # Ranks outside the group take part in this split, so we must make it too.
    world: Any = dist.group.WORLD
    parent = world and world.bound_device_id and distributed_c10d._get_split_source(world)
    if parent:
        options.split_from = parent
        options.split_color = distributed_c10d._process_group_color(group.global_ranks_in_group)
    return nccl(dist.PrefixStore("nccl", group.store), group.group_rank, group.group_size, options)
