"""Sends and receives over a hop, with errors that say what was under way."""

import enum
from datetime import timedelta
from typing import Generic, TypeVar

import torch

from .._native.work import Work
from ..errors import ShmTensorError, with_context
from ._hops import hop
from ._schedule import next_label

_T = TypeVar("_T")


class Kind(enum.IntEnum):
    """The tags. Each direction has its own: with two stages the next rank is the previous one."""

    ACTIVATION = 0
    GRADIENT = 1
    ACTIVATION_SHAPE = 2
    GRADIENT_SHAPE = 3


# For each kind: its name, the stage that it comes from, and the stage that it goes to.
_ROUTES = {
    Kind.ACTIVATION: ("an activation", "previous", "next"),
    Kind.GRADIENT: ("a gradient", "next", "previous"),
    Kind.ACTIVATION_SHAPE: ("an activation's shape", "previous", "next"),
    Kind.GRADIENT_SHAPE: ("a gradient's shape", "next", "previous"),
}
_SENDING = {kind: f"sending {what} to the {to} stage" for kind, (what, _, to) in _ROUTES.items()}
_RECEIVING = {
    kind: f"receiving {what} from the {source} stage" for kind, (what, source, _) in _ROUTES.items()
}


class Transfer(Generic[_T]):
    """A Work whose errors begin with `action`."""

    def __init__(self, work: Work[_T], action: str) -> None:
        self._work = work
        self._action = action

    def wait(self, timeout: float | timedelta | None = None) -> _T:
        try:
            return self._work.wait(timeout)
        except ShmTensorError as error:
            raise with_context(error, self._action) from None

    def is_completed(self) -> bool:
        return self._work.is_completed()


def send(kind: Kind, peer: int, tensor: torch.Tensor, group: object) -> Transfer[None]:
    label = _label(kind, group, is_send=True)
    try:
        return Transfer(hop(peer)._isend(tensor, kind, label), _SENDING[kind])
    except ShmTensorError as error:
        raise with_context(error, _SENDING[kind]) from None


def receive(
    kind: Kind, peer: int, out: torch.Tensor | None, group: object
) -> Transfer[torch.Tensor]:
    label = _label(kind, group, is_send=False)
    try:
        return Transfer(hop(peer)._irecv(kind, out, label), _RECEIVING[kind])
    except ShmTensorError as error:
        raise with_context(error, _RECEIVING[kind]) from None


def _label(kind: Kind, group: object, *, is_send: bool) -> int:
    is_forward = kind in (Kind.ACTIVATION, Kind.ACTIVATION_SHAPE)
    is_shape = kind in (Kind.ACTIVATION_SHAPE, Kind.GRADIENT_SHAPE)
    return next_label(is_send=is_send, is_forward=is_forward, is_shape=is_shape, group=group)
