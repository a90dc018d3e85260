"""Tagged tensors to and from one other rank."""

import atexit
import contextlib
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from ._connect.early_endpoint import EarlyEndpoint
from ._connect.options import Options
from ._connect.peers import Peers
from ._connect.pending import PendingEnd
from ._connect.records import Record, parse_records
from ._native.extension import _C, uninterrupted
from ._native.work import WithdrawableWork, Work
from ._settings import set_up_logging
from .errors import ShmTensorError

_open_ends: "weakref.WeakSet[PendingEnd]" = weakref.WeakSet()
_channels: "weakref.WeakKeyDictionary[Channel, None]" = weakref.WeakKeyDictionary()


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
        self._timeout = options.timeout
        self._pending = PendingEnd(store, options)
        self._use(EarlyEndpoint(self._pending))
        _open_ends.add(self._pending)
        try:
            self._pending.wait_unless_peer_is_busy()
        except BaseException:
            self._pending.close(0)
            raise
        _channels[self] = None
        this = weakref.ref(self)

        def go_native(_: object) -> None:
            with contextlib.suppress(Exception):
                if (channel := this()) is not None:
                    channel._use(channel._pending.connection().endpoint)

        self._pending.result.add_done_callback(go_native)

    def wait_connected(self, timeout: float | timedelta | None = None) -> None:
        """Waits for the end of the handshake, and raises its error if it failed."""
        self._pending.connection(timeout)

    def send(self, t: torch.Tensor, tag: int = 0) -> None:
        """Sends `t`, which may then be overwritten. After a Timeout it has not been sent."""
        return uninterrupted[self._send, t, tag, 0]

    def isend(self, t: torch.Tensor, tag: int = 0) -> Work[None]:
        """Starts a send, without waiting for the peer. Do not write to `t` before wait()."""
        return uninterrupted[self._end.isend, t, tag, 0]

    def recv(
        self,
        tag: int = 0,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> torch.Tensor:
        """Returns the next tensor with this tag, in `out` if that is given."""
        return uninterrupted[self._recv, tag, out, timeout, 0]

    def irecv(
        self,
        tag: int = 0,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> Work[torch.Tensor]:
        """Starts a receive. `timeout` is for a wait() that is given none."""
        if timeout is None:
            return uninterrupted[self._end.irecv, tag, out, 0]
        work = _WorkWithTimeout(_C.to_seconds(timeout, self._timeout))
        work._work = uninterrupted[self._end.irecv, tag, out, 0]
        return work

    def try_recv(self, tag: int = 0) -> torch.Tensor | None:
        """Returns the next tensor with this tag if all of it is here, and otherwise None."""
        return uninterrupted[self._try_recv, tag, 0]

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> torch.Tensor:
        """Returns a tensor in the pool. Sending it needs no copy, but then do not touch it again.

        While the pool is full this returns an ordinary tensor, and counts a miss in stats().
        """
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        like = torch.empty(0, dtype=dtype, device=device)
        return self._end.empty([operator.index(size) for size in sizes], like)

    @property
    def transport(self) -> TransportInfo:
        """The transport's name, "shm", "rdma" or "distributed", with `reasons` and `cuda`."""
        connection = self._pending.connection()
        info = TransportInfo(connection.transport)
        info.reasons = dict(connection.reasons)
        info.cuda = connection.endpoint.cuda_route()
        return info

    def stats(self) -> dict[str, float]:
        """Returns this end's counts of messages, bytes, copies, pool misses and seconds waited."""
        return self._end.stats()

    def pending(self) -> list[Record]:
        """Returns the unfinished operations, and the messages that nobody has asked for."""
        return parse_records(self._pending.trace.pending())

    def history(self) -> list[Record]:
        """Returns the last 256 operations that have ended, oldest first."""
        return parse_records(self._pending.trace.history())

    def close(self) -> None:
        """Finishes pending sends and frees the channel. Received tensors stay valid."""
        self._pending.close(self._timeout)

    def _use(self, end: EarlyEndpoint | _C.Endpoint) -> None:
        # These methods, _isend and _irecv take a label as their last argument. 0 means none.
        self._end, self._send, self._recv, self._try_recv = end, end.send, end.recv, end.try_recv

    def _isend(self, t: torch.Tensor, tag: int, label: int = 0) -> WithdrawableWork[None]:
        return uninterrupted[self._end.isend, t, tag, label]

    def _irecv(self, tag: int, out: torch.Tensor | None, label: int) -> Work[torch.Tensor]:
        return uninterrupted[self._end.irecv, tag, out, label]

    def _irecv_bytes(
        self, tag: int, out: torch.Tensor, claim: _C.Claim | None = None
    ) -> WithdrawableWork[torch.Tensor]:
        """Starts a receive as gloo does: any message that fits is written to the start of `out`."""
        return self._end.irecv_bytes(tag, out, claim)

    def _abort(self) -> None:
        self._pending.abort()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            return self.close()
        # Flush only briefly, and let no error of the close replace the caller's.
        with contextlib.suppress(ShmTensorError):
            self._pending.close(0.1 if kind is KeyboardInterrupt else min(self._timeout, 1.0))
        return None


class _WorkWithTimeout:
    _work: Work[torch.Tensor]

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def wait(self, timeout: float | timedelta | None = None) -> torch.Tensor:
        return self._work.wait(self._seconds if timeout is None else timeout)

    def is_completed(self) -> bool:
        return self._work.is_completed()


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
    return [channel for channel in list(_channels) if channel._pending.is_open]


@atexit.register
def _close_open_channels() -> None:
    for end in list(_open_ends):
        try:
            end.close(_C.LAST_CHANCE_SECONDS)
        except ShmTensorError as error:
            print(f"shm_tensor: {error}", file=sys.stderr)
    _C.dump(_C.DumpReason.EXIT)
