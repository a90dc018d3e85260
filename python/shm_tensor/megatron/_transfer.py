"""Sends and receives over a hop, with errors that say what was under way."""

import enum
from collections.abc import Callable
from datetime import timedelta
from typing import Generic, TypeVar

import torch

from ..channel import Work
from ..errors import ShmTensorError, with_context
from ._hops import current_timeout, hop
from ._schedule import next_tag

_T = TypeVar("_T")
_Result = TypeVar("_Result")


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
    """A Work whose errors begin with `action`, and whose waits follow the group's timeout."""

    def __init__(self, start: Callable[[], Work[_T]], action: str, group: object) -> None:
        self._action, self._group = action, group
        self._work = self._explained(start)

    def wait(self, timeout: float | timedelta | None = None) -> _T:
        timeout = current_timeout(self._group) if timeout is None else timeout
        return self._explained(lambda: self._work.wait(timeout))

    def is_completed(self) -> bool:
        return self._explained(self._work.is_completed)

    def _explained(self, call: Callable[[], _Result]) -> _Result:
        try:
            return call()
        except ShmTensorError as error:
            raise with_context(error, self._action) from None


def send(kind: Kind, peer: int, tensor: torch.Tensor, group: object) -> Transfer[None]:
    tag = _tag(kind, group, is_send=True)
    return Transfer(lambda: hop(peer, group).isend(tensor, tag), _SENDING[kind], group)


def receive(
    kind: Kind, peer: int, out: torch.Tensor | None, group: object
) -> Transfer[torch.Tensor]:
    tag = _tag(kind, group, is_send=False)
    return Transfer(lambda: hop(peer, group).irecv(tag, out=out), _RECEIVING[kind], group)


def _tag(kind: Kind, group: object, *, is_send: bool) -> int:
    is_forward = kind in (Kind.ACTIVATION, Kind.ACTIVATION_SHAPE)
    is_shape = kind in (Kind.ACTIVATION_SHAPE, Kind.GRADIENT_SHAPE)
    return next_tag(kind, is_send=is_send, is_forward=is_forward, is_shape=is_shape, group=group)
