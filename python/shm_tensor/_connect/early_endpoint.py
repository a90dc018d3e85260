"""Stands in for the native endpoint until the handshake has ended."""

from collections.abc import Sequence
from datetime import timedelta

import torch

from .._native.extension import _C, uninterrupted
from .._native.work import WithdrawableWork
from .pending import PendingEnd

_COUNTS = ("messages_sent", "messages_received", "bytes_sent", "bytes_received", "copies")


class EarlyEndpoint:
    """Has the methods of _C.Endpoint. Blocking ones wait for the handshake, and the rest queue."""

    def __init__(self, pending: PendingEnd) -> None:
        self._pending = pending

    def send(self, t: torch.Tensor, tag: int, label: int, /) -> None:
        with self._pending.blocking(
            is_send=True, tag=_C.to_tag(tag), label=label, tensor=t
        ) as operation:
            self._pending.seconds_after_handshake(None, operation)
        return uninterrupted[self._pending.connection().endpoint.send, t, tag, label]

    def recv(
        self, tag: int, out: torch.Tensor | None, timeout: float | timedelta | None, label: int, /
    ) -> torch.Tensor:
        with self._pending.blocking(tag=_C.to_tag(tag), label=label, tensor=out) as operation:
            seconds = self._pending.seconds_after_handshake(timeout, operation)
        return uninterrupted[self._pending.connection().endpoint.recv, tag, out, seconds, label]

    def isend(self, t: torch.Tensor, tag: int, label: int, /) -> WithdrawableWork[None]:
        tag, held = _C.to_tag(tag), _C.hold_for_send(t)

        def start(end: _C.Endpoint) -> WithdrawableWork[None]:
            if isinstance(held, _C.EarlyDownload):
                return uninterrupted[end.isend_download, held, tag, label]
            return uninterrupted[end.isend, held, tag, label]

        return self._pending.post(start, None, is_send=True, tag=tag, label=label, tensor=t)

    def irecv(
        self, tag: int, out: torch.Tensor | None, label: int, /
    ) -> WithdrawableWork[torch.Tensor]:
        if out is not None:
            _C.check_destination(out)
        tag = _C.to_tag(tag)

        def start(end: _C.Endpoint) -> WithdrawableWork[torch.Tensor]:
            return uninterrupted[end.irecv, tag, out, label]

        return self._pending.post(start, out, tag=tag, label=label, tensor=out)

    def irecv_bytes(
        self, tag: int, out: torch.Tensor, claim: _C.Claim | None, /
    ) -> WithdrawableWork[torch.Tensor]:
        _C.check_destination(out)
        tag, alias = _C.to_tag(tag), out.detach()

        def start(end: _C.Endpoint) -> WithdrawableWork[torch.Tensor]:
            return end.irecv_bytes(tag, alias, claim)

        return self._pending.post(start, out, tag=tag, tensor=out, claim=claim)

    def try_recv(self, tag: int, label: int, /) -> torch.Tensor | None:
        if self._pending.has_ended():
            return uninterrupted[self._pending.connection().endpoint.try_recv, tag, label]
        self._pending.check_usable()
        _C.to_tag(tag)
        return None

    def empty(self, shape: Sequence[int], like: torch.Tensor, /) -> torch.Tensor:
        return self._pending.connection().endpoint.empty(shape, like)

    def stats(self) -> dict[str, float]:
        if self._pending.has_succeeded():
            return self._pending.connection().endpoint.stats()
        return {**dict.fromkeys(_COUNTS, 0), "pool_misses": 0, "wait_seconds": 0.0}
