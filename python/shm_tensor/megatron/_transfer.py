"""Sends and receives over a hop, with errors that say what was under way."""

import enum
from datetime import timedelta
from typing import Generic, TypeVar

import torch

from .._native.work import Work
from ..errors import ShmTensorError
from ._hops import hop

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
    """A Work whose errors begin with `action`. A channel itself knows only the tag."""

    def __init__(self, work: Work[_T], action: str) -> None:
        self._work = work
        self._action = action

    def wait(self, timeout: float | timedelta | None = None) -> _T:
        try:
            return self._work.wait(timeout)
        except ShmTensorError as error:
            raise _during(self._action, error) from None

    def is_completed(self) -> bool:
        return self._work.is_completed()


def send(kind: Kind, peer: int, tensor: torch.Tensor) -> Transfer[None]:
    try:
        return Transfer(hop(peer).isend(tensor, kind), _SENDING[kind])
    except ShmTensorError as error:
        raise _during(_SENDING[kind], error) from None


def receive(kind: Kind, peer: int, out: torch.Tensor | None = None) -> Transfer[torch.Tensor]:
    try:
        return Transfer(hop(peer).irecv(kind, out=out), _RECEIVING[kind])
    except ShmTensorError as error:
        raise _during(_RECEIVING[kind], error) from None


def _during(action: str, error: ShmTensorError) -> ShmTensorError:
    """Returns a copy of the error, with `action` before its cause."""
    described = type(error)(f"{action}: {error.cause}", error.remedy)
    vars(described).update(vars(error) | vars(described))
    return described
