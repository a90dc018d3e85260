"""Patches the few places where torch accepts only gloo or NCCL, by name or by class.

No patch changes anything for a group on another backend.
"""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from .._native.extension import _C

_c10d: Any = distributed_c10d
_Patch = Callable[..., Any]


def our_backend(group: Any, *devices: str) -> _C.Backend | None:
    """Returns the group's backend for the first of these devices that we serve."""
    group = dist.group.WORLD if group is None else group
    for device in map(torch.device, devices or ("cpu", "cuda")):
        if device in getattr(group, "_device_types", ()):
            backend = group._get_backend(device)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), _C.Backend):
                return backend
    return None


def _get_backend(original: _Patch, group: Any = None) -> Any:
    """Returns "gloo" for our groups when the caller is monitored_barrier.

    Up to torch 2.13, that refuses any other name. Replacing monitored_barrier itself would miss
    callers that have already imported it.
    """
    is_asking = sys._getframe(2).f_code.co_name == "monitored_barrier"
    is_torch = sys._getframe(2).f_globals is vars(_c10d)
    return "gloo" if is_asking and is_torch and our_backend(group, "cpu") else original(group)


def _get_split_source(original: _Patch, group: Any) -> Any:
    """Returns the NCCL backend inside ours, because torch puts the result into NCCL's options."""
    source = original(group)
    return source.group.nccl if isinstance(source, _C.Backend) else source


def _set_pg_timeout(original: _Patch, timeout: timedelta, group: Any = None) -> None:
    backend = our_backend(group)
    if backend is not None:
        backend.group.set_timeout(timeout / timedelta(milliseconds=1))
    group = dist.group.WORLD if group is None else group
    if backend is None or not all(our_backend(group, str(d)) for d in group._device_types):
        original(timeout, group)


def _split_group(
    original: _Patch, parent_pg: Any = None, split_ranks: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Splits a group with new_group. DeviceMesh calls this, and older torch splits only NCCL."""
    if our_backend(parent_pg, "cuda") is None or not split_ranks:
        return original(parent_pg, split_ranks, *args, **kwargs)
    parent: Any = parent_pg or dist.group.WORLD
    groups = [[dist.get_global_rank(parent, rank) for rank in ranks] for ranks in split_ranks]
    own = next((ranks for ranks in groups if dist.get_rank() in ranks), None)
    options = dict(zip(("timeout", "pg_options", "group_desc"), args, strict=False)) | kwargs
    options["backend"] = dist.get_backend(parent)
    if parent is not dist.group.WORLD:  # Only the parent's members make this call.
        return own and dist.new_group(own, use_local_synchronization=True, **options)
    made = [dist.new_group(ranks, **options) for ranks in groups]
    return own and made[groups.index(own)]


def _ask_the_backend(method: str) -> _Patch:
    """Returns a patch that forwards a ProcessGroup's `method` to our backend, if it has ours."""

    def patch(original: _Patch, group: Any) -> Any:
        backend = our_backend(group)
        is_default = backend is not None and _ORIGINAL_NAME(group) in ("custom", backend.name())
        return getattr(backend, method)() if is_default else original(group)

    return patch


def _get_ddp_logging_data(original: _Patch, model: Any) -> Any:
    """Names our backend, which torch's C++ calls "custom"."""
    data = original(model)
    if data.get("backend_name") == "custom" and our_backend(model.process_group):
        data["backend_name"] = model.process_group.name()
    return data


_ORIGINAL_NAME = dist.ProcessGroup.name


def _install(name: str, patch: _Patch, *owners: Any) -> None:
    """Replaces `name` on each owner with `patch`, which gets the original as first argument."""
    original = getattr(owners[0], name, None)
    if original is None:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    for owner in owners:
        if hasattr(owner, name):
            setattr(owner, name, patched)


@functools.cache
def patch_torch() -> None:
    _install("get_backend", _get_backend, _c10d)
    _install("_get_split_source", _get_split_source, _c10d)
    if not hasattr(dist, "set_timeout"):
        _install("_set_pg_timeout", _set_pg_timeout, _c10d)
    if not hasattr(dist.ProcessGroup, "split_group"):
        _install("split_group", _split_group, _c10d, dist, device_mesh)
    for name in ("_get_sequence_number_for_group", "_set_sequence_number_for_group", "name"):
        _install(name, _ask_the_backend(name), dist.ProcessGroup)
    _install("_get_backend_name", _ask_the_backend("name"), dist.ProcessGroup)
    _install("_get_ddp_logging_data", _get_ddp_logging_data, DistributedDataParallel)
