"""Tagged tensors to and from one other rank."""

import json
import operator
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
import torch.distributed as dist

from ._connect.connector import Connector
from ._connect.endings import close_at_exit, report_lost_sends
from ._connect.options import Options
from ._connect.peers import Peers
from ._native.extension import _C, uninterrupted
from ._settings import set_up_logging
from .errors import ShmTensorError

Record = dict[str, Any]
_Result_co = TypeVar("_Result_co", covariant=True)
_COLUMNS = json.loads(_C.RECORD_COLUMNS)
_TIMES = ("started", "wait_began", "finished")

_channels: "weakref.WeakKeyDictionary[Channel, None]" = weakref.WeakKeyDictionary()


@runtime_checkable
class Work(Protocol[_Result_co]):
    """A transfer that goes on whether or not anybody waits for it."""

    def wait(self, timeout: float | timedelta | None = None) -> _Result_co:
        """Returns the received tensor, or None for a send. After a Timeout it is still pending."""

    def is_completed(self) -> bool:
        """Whether wait() would end at once. A failed send, or receive into `out`, raises."""


class TransportInfo(str):
    """A transport's name, with why it was chosen."""

    reasons: dict[str, str]
    """Why each other transport is not used."""
    cuda: str | None
    """None before the first CUDA tensor; then "ipc", or "staged: " and why."""

    def __repr__(self) -> str:
        notes = [f"not {name}: {why}" for name, why in self.reasons.items()]
        notes += [f"CUDA tensors: {self.cuda}"] if self.cuda else []
        return f"<{self} ({'; '.join(notes)})>"


class Channel:
    """One end of a connection between two ranks. Get one from connect(). Threads may share it."""

    def __init__(self, store: dist.Store, options: Options) -> None:
        set_up_logging()
        self._connector = Connector(store, options)
        self._end = self._connector.endpoint
        self._send, self._isend, self._recv, self._irecv, self._try_recv = self._end.transfers()
        close_at_exit(self._connector)
        try:
            if not options.in_background:
                self._connector.wait_unless_peer_is_busy()
        except BaseException:
            self._connector.abort()
            raise
        _channels[self] = None

    def wait_connected(self, timeout: float | timedelta | None = None) -> None:
        """Waits for the end of the handshake, and raises its error if it failed."""
        self._connector.wait(timeout)

    def send(self, t: torch.Tensor, tag: int = 0) -> None:
        """Sends `t`, which may then be overwritten. After a Timeout it has not been sent."""
        return uninterrupted[self._send, t, tag]

    def isend(self, t: torch.Tensor, tag: int = 0) -> Work[None]:
        """Starts a send, without waiting for the peer. Do not write to `t` before wait()."""
        return uninterrupted[self._isend, t, tag]

    def recv(
        self,
        tag: int = 0,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> torch.Tensor:
        """Returns the next tensor with this tag, in `out` if that is given."""
        return uninterrupted[self._recv, tag, out, timeout]

    def irecv(
        self,
        tag: int = 0,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> Work[torch.Tensor]:
        """Starts a receive. `timeout` is for a wait() that is given none."""
        return uninterrupted[self._irecv, tag, out, timeout]

    def try_recv(self, tag: int = 0) -> torch.Tensor | None:
        """Returns the next tensor with this tag if all of it is here, and otherwise None."""
        return uninterrupted[self._try_recv, tag]

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> torch.Tensor:
        """Returns a tensor in the pool. Sending it needs no copy, and leaves it with no elements.

        While the pool is full this returns an ordinary tensor, and counts a miss in stats().
        """
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        like = torch.empty(0, dtype=dtype, device=device)
        self.wait_connected()
        return self._end.empty([operator.index(size) for size in sizes], like)

    @property
    def transport(self) -> TransportInfo:
        """The transport's name, "shm", "rdma" or "distributed", with `reasons` and `cuda`."""
        self.wait_connected()
        connection = self._connector.connection
        assert connection is not None
        info = TransportInfo(connection.name)
        info.reasons = dict(connection.reasons)
        info.cuda = self._end.cuda_route()
        return info

    def stats(self) -> dict[str, float]:
        """Returns this end's counts of messages, bytes, copies, pool misses and seconds waited."""
        return self._end.stats()

    def pending(self) -> list[Record]:
        """Returns the unfinished operations, and the messages that nobody has asked for."""
        return _parse_records(self._end.records(True))

    def history(self) -> list[Record]:
        """Returns the last 256 operations that have ended, oldest first."""
        return _parse_records(self._end.records(False))

    def close(self) -> None:
        """Finishes pending sends and frees the channel. Received tensors stay valid."""
        self._connector.close(self._connector.options.timeout)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        # Flush only briefly, and let no error of the close replace the caller's.
        seconds = 0.1 if kind is KeyboardInterrupt else min(self._connector.options.timeout, 1.0)
        with report_lost_sends(is_known=isinstance(error, ShmTensorError)):
            self._connector.close(seconds)
        return None


def _parse_records(rows: str) -> list[Record]:
    records = [dict(zip(_COLUMNS, row, strict=True)) for row in json.loads(rows)]
    for record in records:
        record.update({name: record[name] / 1e9 for name in _TIMES if record[name] is not None})
    return records


def resolve_store(store: dist.Store | None, rank: int | None, peer: int) -> tuple[dist.Store, int]:
    """Returns the store and the rank, from the default process group where they are None."""
    if store is not None and rank is not None:
        return store, rank
    if not dist.is_initialized():
        raise ShmTensorError(
            "there is no default process group to find the peer through",
            "Call torch.distributed.init_process_group() first, or pass both store= and rank=",
        )
    if store is None:
        store = dist.distributed_c10d._get_default_store()
        if rank is None and isinstance(peer, int) and peer >= dist.get_world_size():
            raise ValueError(f"there is no rank {peer} in a world of {dist.get_world_size()}")
    return store, dist.get_rank() if rank is None else rank


def connect(
    peer: int,
    *,
    name: str = "default",
    store: dist.Store | None = None,
    rank: int | None = None,
    transport: str | None = None,
    timeout: float | timedelta | None = None,
    pool_bytes: int | None = None,
    backlog_bytes: int | None = None,
    verify: bool | None = None,
) -> Channel:
    """Opens a channel to the global rank `peer`, which must call this too.

    The last five arguments default to the variables SHM_TENSOR_TRANSPORT and so on.

    Args:
        name: Tells apart several channels between the same two ranks.
        store, rank: Default to those of the default process group.
        transport: "auto", "shm", "rdma" or "distributed". A named one never falls back.
        timeout: Seconds allowed for connecting, and for each later wait.
        pool_bytes: Memory reserved for what this rank sends.
        backlog_bytes: Limit on the messages buffered, beyond the pool, before recv asks for them.
        verify: Checks a checksum of every message, both ways, if either rank asks.
    """
    store, rank = resolve_store(store, rank, peer)
    options = Options.checked(
        rank,
        peer,
        name=name,
        transport=transport,
        timeout=timeout,
        pool_bytes=pool_bytes,
        backlog_bytes=backlog_bytes,
        verify=verify,
    )
    return Channel(store, options)


def open_peers(
    store: dist.Store,
    rank: int,
    on_open: Callable[[int, Channel], None] | None = None,
    /,
    **options: Any,
) -> Peers[Channel]:
    """Returns channels that each open on first use. `options` are those of Options.checked."""

    def open_channel(peer: int) -> Channel:
        channel = Channel(store, Options.checked(rank, peer, in_background=True, **options))
        if on_open is not None:
            on_open(peer, channel)
        return channel

    return Peers(open_channel)


def channels() -> list[Channel]:
    """Returns every open channel of this process, whoever opened it, oldest first."""
    return [channel for channel in list(_channels) if channel._connector.is_open]
