"""Replaces the three private functions through which Megatron's pipeline sends."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._connect.options import resolve_settings
from .._settings import set_up_logging
from ..errors import ShmTensorError
from . import _hops
from ._schedule import watch_schedules
from ._transfer import Kind, Transfer, receive, send

MODULE = "megatron.core.pipeline_parallel.p2p_communication"


class UnsupportedMegatron(ShmTensorError):
    """This Megatron sends in a way that is unknown here. Private: callers catch ShmTensorError."""


def _p2p_ops(
    *,
    tensor_send_prev: torch.Tensor | None,
    tensor_recv_prev: torch.Tensor | None,
    tensor_send_next: torch.Tensor | None,
    tensor_recv_next: torch.Tensor | None,
    group: object,
    prev_pipeline_rank: int,
    next_pipeline_rank: int,
) -> dict[str, Transfer[Any]]:
    _refuse_virtual_ranks()
    transfers: dict[str, Transfer[Any]] = {}
    # Sends first: the neighbours are waiting for them.
    for name, tensor, peer, kind in (
        ("send_next", tensor_send_next, next_pipeline_rank, Kind.ACTIVATION),
        ("send_prev", tensor_send_prev, prev_pipeline_rank, Kind.GRADIENT),
        ("recv_prev", tensor_recv_prev, prev_pipeline_rank, Kind.ACTIVATION),
        ("recv_next", tensor_recv_next, next_pipeline_rank, Kind.GRADIENT),
    ):
        if tensor is None:
            continue
        is_send = name.startswith("send")
        if not is_send and not tensor.is_contiguous():
            raise ValueError("the tensor to receive into must be contiguous")
        # Flat, since with NCCL and gloo the two ranks need agree only on the number of elements.
        transfers[name] = (send if is_send else receive)(
            kind, peer, tensor.detach().reshape(-1), group
        )
    return transfers


def _batched_p2p_ops(*, bypass_controller: bool = False, **arguments: Any) -> list[Transfer[Any]]:
    """Starts the same transfers. Only MegatronApp's virtual ranks need `bypass_controller`."""
    return list(_p2p_ops(**arguments).values())


def _refuse_virtual_ranks() -> None:
    """Raises if MegatronApp has renumbered the ranks: tensors would go to the wrong process."""
    layer = sys.modules.get("megatron.virtual_tensor_parallel_communication")
    if not getattr(layer, "normal_communication", True):
        raise UnsupportedMegatron(
            "MegatronApp is using virtual ranks, which channels cannot reach",
            "Leave out --forward-backward-disaggregating, or run without shm_tensor.megatron",
        )


_Shapes = tuple[list[int], list[int]]


def _exchange_shapes(
    sends: tuple[torch.Tensor | None, torch.Tensor | None],
    receives: tuple[bool, bool],
    prev_rank: int,
    next_rank: int,
    group: object,
) -> _Shapes:
    """Returns the neighbours' shapes. Every pair is (forward, backward).

    Shapes go as CPU tensors, so that no GPU has to stop.
    """
    _refuse_virtual_ranks()
    kinds = (Kind.ACTIVATION_SHAPE, Kind.GRADIENT_SHAPE)
    transfers = [
        send(kind, peer, torch.tensor(tensor.shape, dtype=torch.int64, device="cpu"), group)
        for tensor, peer, kind in zip(sends, (next_rank, prev_rank), kinds, strict=True)
        if tensor is not None
    ]
    from_prev, from_next = (
        receive(kind, peer, None, group).wait().tolist() if wanted else [0, 0, 0]
        for wanted, peer, kind in zip(receives, (prev_rank, next_rank), kinds, strict=True)
    )
    for transfer in transfers:
        transfer.wait()
    return from_prev, from_next


def _shapes_method(
    self: Any,
    tensor_send_next: torch.Tensor | None,
    tensor_send_prev: torch.Tensor | None,
    recv_prev: bool,
    recv_next: bool,
) -> _Shapes:
    sends = (tensor_send_next, tensor_send_prev)
    return _exchange_shapes(
        sends,
        (recv_prev, recv_next),
        self.prev_rank,
        self.next_rank,
        getattr(self, "pp_group", None),
    )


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
        state.get_pipeline_model_parallel_group(),
    )


def _parameters(function: Callable[..., Any]) -> str:
    return f"({', '.join(inspect.signature(function).parameters)})"


def _replacements(module: ModuleType) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Returns each patch as (owner, name, replacement). Raises if a signature is unknown."""
    owner = getattr(module, "P2PCommunicator", module)
    shapes = _shapes_function if owner is module else _shapes_method
    stock = _parameters(_p2p_ops)
    megatron_app = stock.replace(")", ", bypass_controller)")
    plan: list[tuple[Any, str, Callable[..., Any], list[str]]] = [
        (module, "_p2p_ops", _p2p_ops, [stock]),
        (module, "_batched_p2p_ops", _batched_p2p_ops, [stock, megatron_app]),
        (owner, "_communicate_shapes", shapes, [_parameters(shapes)]),
    ]
    for holder, name, ours, known in plan:
        theirs = getattr(holder, name, None)
        if theirs is ours or (callable(theirs) and _parameters(theirs) in known):
            continue
        found = f"takes {_parameters(theirs)}" if callable(theirs) else "does not exist"
        raise UnsupportedMegatron(
            f"this Megatron is not supported: {name} in {MODULE} {found}, and shm_tensor "
            f"replaces one that takes {known[0]}",
            "Use megatron-core 0.12 to 0.21",
        )
    return [(holder, name, ours) for holder, name, ours, _ in plan]


def enable(**options: Any) -> None:
    """Routes Megatron's pipeline activations, gradients and shapes through channels.

    Call it on every rank, before or after model-parallel init. The options are `transport`,
    `timeout`, `pool_bytes`, `backlog_bytes` and `verify`, as for shm_tensor.connect().
    """
    resolve_settings(options)
    try:
        module = importlib.import_module(MODULE)
    except ModuleNotFoundError as error:
        raise ShmTensorError(
            f"Megatron cannot be imported ({error})",
            "Install megatron-core, or put Megatron-LM on PYTHONPATH",
        ) from error
    replacements = _replacements(module)
    _hops.close_with_their_groups()
    for holder, name, replacement in replacements:
        setattr(holder, name, replacement)
    watch_schedules()
    _hops.options.update(options)
    # Show which transport each hop uses, even if the program has set up no logging.
    set_up_logging(logging.INFO)
