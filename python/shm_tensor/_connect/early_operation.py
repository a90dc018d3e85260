"""Records and describes an operation that began before its channel's handshake ended."""

import contextlib

import torch

from .._native.extension import _C
from .._native.profiler import profiled
from ..errors import PeerLost, Timeout

_State = _C.RecordState


def state_after(error: BaseException) -> "_C.RecordState":
    """Returns the recorded state of an operation that ended with `error`."""
    if isinstance(error, (Timeout, PeerLost)):
        return _State.TIMEOUT if isinstance(error, Timeout) else _State.PEER_LOST
    return _State.FAILED if isinstance(error, Exception) else _State.WITHDRAWN


def error_text(error: BaseException | None) -> str:
    return "" if error is None else str(error).encode(errors="backslashreplace").decode()


class EarlyOperation:
    """The record of a send or a receive, or, with no tag, of a wait for the handshake itself."""

    def __init__(
        self,
        trace: _C.ChannelTrace,
        peer: int,
        *,
        is_send: bool = False,
        tag: int | None = None,
        label: int = 0,
        tensor: torch.Tensor | None = None,
        claim: _C.Claim | None = None,
    ) -> None:
        self.is_send, self.tag, self.any_source = is_send, tag, claim is not None
        self._trace, self._peer, self._label, self._claim = trace, peer, label, claim
        self._number = trace.add_early(
            is_send, -1 if tag is None else tag, label, tensor, self.any_source
        )
        self._size = None if tensor is None else tensor.nbytes

    def describe(self) -> str:
        """Returns text such as "sending to rank 1 with tag 0"."""
        assert self.tag is not None
        doing = "sending to" if self.is_send else "receiving from"
        return f"{doing} rank {self._peer} with {_C.describe_subject(self.tag, self._label)}"

    def profiled(self, prefix: str) -> contextlib.AbstractContextManager[object]:
        """Returns a profiler range. `prefix` is "i" for the start, and "wait_" for a wait."""
        if self.tag is None:
            return contextlib.nullcontext()
        action = prefix + ("send" if self.is_send else "recv")
        return profiled(action, self._peer, self.tag, self._label, self._size)

    def note(self, state: "_C.RecordState", error: BaseException | None = None) -> None:
        self._trace.update_early(self._number, state, error_text(error), False)

    def end(self, state: "_C.RecordState", error: BaseException | None = None) -> None:
        self._trace.update_early(self._number, state, error_text(error), True)

    def withdraw(self) -> None:
        """Records it as withdrawn. An any-source receive served elsewhere leaves no record."""
        if self._claim is not None and self._claim.source(0) is not None:
            self.forget()
        else:
            self.end(_State.WITHDRAWN)

    def forget(self) -> None:
        """Removes the record, because the connected channel keeps its own from here on."""
        self._trace.forget_early(self._number)
