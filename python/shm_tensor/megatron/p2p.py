"""Replaces the three private functions through which Megatron's pipeline sends."""

import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from .._connect.options import resolve_settings
from .._connect.peers import Peers
from .._native.tensors import flat, flat_destination
from .._native.work import Work
from .._settings import set_up_logging
from ..channel import Channel, open_peers, resolve_store
from ..errors import ShmTensorError

# A tag for each direction: with two stages the next rank is also the previous one.
_FORWARD, _BACKWARD, _FORWARD_SHAPE, _BACKWARD_SHAPE = range(4)
_MODULE = "megatron.core.pipeline_parallel.p2p_communication"

_options: dict[str, Any] = {}
_peers_by_world: dict[object, Peers[Channel]] = {}


def _world_timeout() -> dict[str, timedelta]:
    """So that --distributed-timeout-minutes governs the pipeline as before."""
    world: Any = dist.group.WORLD
    for device in ("cuda", "cpu"):
        with contextlib.suppress(RuntimeError, AttributeError):
            return {"timeout": world._get_backend(torch.device(device)).options._timeout}
    return {}


def _peers() -> Peers[Channel]:
    world = dist.distributed_c10d._get_default_store()  # A new one comes with each init.
    if world not in _peers_by_world:
        while _peers_by_world:  # Those of a process group that has been destroyed.
            _peers_by_world.popitem()[1].close()
        store, rank = resolve_store(None, None, 0)
        _peers_by_world[world] = open_peers(
            store,
            rank,
            name="megatron",
            label="pipeline hop",
            defaults=_world_timeout(),
            **_options,
        )
    return _peers_by_world[world]


def _p2p_ops(
    *,
    tensor_send_prev: torch.Tensor | None,
    tensor_recv_prev: torch.Tensor | None,
    tensor_send_next: torch.Tensor | None,
    tensor_recv_next: torch.Tensor | None,
    group: object,
    prev_pipeline_rank: int,
    next_pipeline_rank: int,
) -> dict[str, Work[Any]]:
    peers, works = _peers(), dict[str, Work[Any]]()
    # Sends first: the neighbours are waiting for them.
    for name, tensor, peer, tag in (
        ("send_next", tensor_send_next, next_pipeline_rank, _FORWARD),
        ("send_prev", tensor_send_prev, prev_pipeline_rank, _BACKWARD),
        ("recv_prev", tensor_recv_prev, prev_pipeline_rank, _FORWARD),
        ("recv_next", tensor_recv_next, next_pipeline_rank, _BACKWARD),
    ):
        if tensor is not None and name.startswith("send"):
            works[name] = peers[peer].isend(flat(tensor), tag)
        elif tensor is not None:
            works[name] = peers[peer].irecv(tag, out=flat_destination(tensor))
    return works


def _batched_p2p_ops(**arguments: Any) -> list[Work[Any]]:
    return list(_p2p_ops(**arguments).values())


_Shapes = tuple[list[int], list[int]]


def _exchange_shapes(
    sends: tuple[torch.Tensor | None, torch.Tensor | None],
    receives: tuple[bool, bool],
    prev_rank: int,
    next_rank: int,
) -> _Shapes:
    """Both pairs are (forward, backward). Shapes go as CPU tensors, so no GPU has to stop."""
    peers, tags = _peers(), (_FORWARD_SHAPE, _BACKWARD_SHAPE)
    works = [
        peers[peer].isend(torch.tensor(tensor.shape, dtype=torch.int64, device="cpu"), tag)
        for tensor, peer, tag in zip(sends, (next_rank, prev_rank), tags, strict=True)
        if tensor is not None
    ]
    from_prev, from_next = (
        peers[peer].recv(tag).tolist() if wanted else [0, 0, 0]
        for wanted, peer, tag in zip(receives, (prev_rank, next_rank), tags, strict=True)
    )
    for work in works:
        work.wait()
    return from_prev, from_next


def _shapes_method(
    self: Any,
    tensor_send_next: torch.Tensor | None,
    tensor_send_prev: torch.Tensor | None,
    recv_prev: bool,
    recv_next: bool,
) -> _Shapes:
    sends = (tensor_send_next, tensor_send_prev)
    return _exchange_shapes(sends, (recv_prev, recv_next), self.prev_rank, self.next_rank)


def _shapes_function(
    tensor_send_next: torch.Tensor | None,
    tensor_send_prev: torch.Tensor | None,
    recv_prev: bool,
    recv_next: bool,
    config: object,
) -> _Shapes:
    state = importlib.import_module("megatron.core.parallel_state")
    return _exchange_shapes(
        (tensor_send_next, tensor_send_prev),
        (recv_prev, recv_next),
        state.get_pipeline_model_parallel_prev_rank(),
        state.get_pipeline_model_parallel_next_rank(),
    )


def _parameters(function: Callable[..., Any]) -> str:
    return f"({', '.join(inspect.signature(function).parameters)})"


def _replacements(module: ModuleType) -> list[tuple[Any, str, Callable[..., Any]]]:
    """What to set where. Raises, before anything is changed, if a signature is unknown."""
    owner = getattr(module, "P2PCommunicator", module)
    shapes = _shapes_function if owner is module else _shapes_method
    plan: list[tuple[Any, str, Callable[..., Any], Callable[..., Any]]] = [
        (module, "_p2p_ops", _p2p_ops, _p2p_ops),
        (module, "_batched_p2p_ops", _batched_p2p_ops, _p2p_ops),
        (owner, "_communicate_shapes", shapes, shapes),
    ]
    for holder, name, ours, model in plan:
        theirs = getattr(holder, name, None)
        if theirs is ours or (callable(theirs) and _parameters(theirs) == _parameters(model)):
            continue
        found = f"takes {_parameters(theirs)}" if callable(theirs) else "does not exist"
        raise ShmTensorError(
            f"this Megatron is not supported: {name} in {_MODULE} {found}, and shm_tensor "
            f"replaces one that takes {_parameters(model)}. Use megatron-core 0.12 to 0.21"
        )
    return [(holder, name, ours) for holder, name, ours, _ in plan]


def enable(**options: Any) -> None:
    """Routes Megatron's pipeline activations, gradients and shapes through channels.

    Call it on every rank, before or after model-parallel init. The options are `transport`,
    `timeout`, `pool_bytes`, `backlog_bytes` and `verify`, as for shm_tensor.connect().
    """
    resolve_settings(options)
    try:
        module = importlib.import_module(_MODULE)
    except ModuleNotFoundError as error:
        raise ShmTensorError(
            f"Megatron cannot be imported ({error}). Install megatron-core, or put Megatron-LM "
            "on PYTHONPATH"
        ) from error
    for holder, name, replacement in _replacements(module):
        setattr(holder, name, replacement)
    _options.update(options)
    # Which transport a run got matters enough to show without any logging set up.
    set_up_logging(logging.INFO)


def channels() -> dict[int, Channel]:
    """The channels that the pipeline has opened so far, by the neighbour's global rank."""
    return {rank: c for peers in _peers_by_world.values() for rank, c in peers.channels.items()}
