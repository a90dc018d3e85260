"""Receives from any source.

Each is posted on every open channel, with one Claim that only the first message can take. While any
is pending, a thread opens a channel to each rank that has begun to connect.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from .._connect.rendezvous import is_calling
from .._connect.store import KeySpace
from .._native.dumps import dump_for
from .._native.extension import _C
from .._native.profiler import profiled
from .._native.work import WithdrawableWork
from ..channel import Channel
from ..errors import PeerLost, ShmTensorError, Timeout

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_instances: "weakref.WeakSet[AnySource]" = weakref.WeakSet()


class AnyReceive:
    """The Work of one receive from any source."""

    def __init__(self, owner: "AnySource", tag: int, out: torch.Tensor) -> None:
        self.tag, self.out = tag, out
        self.claim = _C.Claim()
        self.works: dict[int, WithdrawableWork[torch.Tensor]] = {}
        self.refusals: dict[int, ShmTensorError] = {}  # From channels that failed to connect.
        self._owner = owner

    def post_on(self, peer: int, channel: Channel) -> None:
        try:
            self.works[peer] = channel._irecv_bytes(self.tag, self.out, self.claim)
        except ShmTensorError as error:
            self.refusals[peer] = error

    def wait(self, timeout: float | timedelta | None = None) -> torch.Tensor:
        seconds = _C.to_seconds(timeout, self._owner.seconds)
        deadline = time.monotonic() + seconds
        try:
            with profiled("wait_recv", "any", self.tag, 0, self.out.nbytes):
                peer = self._await_source(seconds)
        except ShmTensorError as error:
            dump_for(error)
            raise
        self._owner.settle(self)
        return self.works[peer].wait(max(deadline - time.monotonic(), 0))

    def _await_source(self, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        left = seconds
        while (peer := self.claim.source(min(left, _POLL_SECONDS))) is None:
            if (failure := self._failure()) is not None:
                raise failure
            if (left := deadline - time.monotonic()) <= 0:
                for work in list(self.works.values()):  # Records the timeout on each channel.
                    with contextlib.suppress(ShmTensorError, ValueError):
                        work.wait(0)
                raise Timeout(
                    f"rank {self._owner.rank}, receiving from any rank with tag {self.tag}: timed "
                    f"out after {seconds:g} s: no rank has sent with this tag",
                    "Check that one gets to its send, or pass a longer timeout",
                )
        return peer

    def is_completed(self) -> bool:
        if (peer := self.claim.source(0)) is None:
            return self._failure() is not None
        self._owner.settle(self)
        return self.works[peer].is_completed()

    def _withdraw(self) -> bool:
        is_withdrawn = self.claim.withdraw()
        self._owner.settle(self)
        peer = self.claim.source(0)
        return is_withdrawn if peer is None else self.works[peer]._withdraw()

    def _is_committed(self) -> bool:
        peer = self.claim.source(0)
        return peer is not None and self.works[peer]._is_committed()

    def _failure(self) -> ShmTensorError | None:
        """Returns an error if no message can arrive any more, and otherwise None."""
        if self._owner.failure is not None:
            return self._owner.failure
        lost = {*self.refusals, *(p for p, work in list(self.works.items()) if work.is_completed())}
        others = set(self._owner.ranks) - {self._owner.rank}
        if not others or not others <= lost or self.claim.source(0) is not None:
            return None
        return PeerLost(
            f"rank {self._owner.rank}, receiving from any rank with tag {self.tag}: every other "
            "rank is gone or has closed the group",
            "Look for the cause in their logs",
        )


class AnySource:
    """A group's pending receives from any source. Ranks are global."""

    def __init__(
        self, store: dist.Store, name: str, ranks: Sequence[int], rank: int, seconds: float
    ) -> None:
        self.ranks, self.rank, self.seconds = ranks, rank, seconds
        self.failure: ShmTensorError | None = None
        self._store, self._name = store, name
        self._lock = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._pending: dict[AnyReceive, None] = {}  # In the order of posting.
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()
        _instances.add(self)

    def add_channel(self, peer: int, channel: Channel) -> None:
        with self._lock:
            self._channels[peer] = channel
            for receive in self._pending:
                receive.post_on(peer, channel)

    def post(
        self, tag: int, out: torch.Tensor, open_channel: Callable[[int], object]
    ) -> AnyReceive:
        _C.check_destination(out)
        receive = AnyReceive(self, _C.to_tag(tag), out)
        with self._lock:
            # The channel that delivered most recently comes last, so that no sender starves.
            for peer, channel in self._channels.items():
                receive.post_on(peer, channel)
            self._pending[receive] = None
            if self._watcher is None and not self._closed.is_set():
                self.failure = None
                self._watcher = threading.Thread(
                    target=self._watch, args=(open_channel,), name="shm_tensor any", daemon=True
                )
                self._watcher.start()
        return receive

    def settle(self, receive: AnyReceive) -> None:
        """Withdraws a matched or withdrawn receive from all channels but the one that served it."""
        with self._lock:
            if receive not in self._pending:
                return
            del self._pending[receive]
            source = receive.claim.source(0)
            if source in self._channels:
                self._channels[source] = self._channels.pop(source)
            for peer in receive.works.keys() - {source}:
                receive.works.pop(peer)._withdraw()

    def close(self) -> None:
        self.failure = ShmTensorError("the process group has been destroyed")
        self._closed.set()
        watcher = self._watcher
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join(1)

    def _watch(self, open_channel: Callable[[int], object]) -> None:
        """The watcher's loop: settles matched receives, and opens channels to ranks that call.

        It ends once nothing has been pending for _IDLE_SECONDS.
        """
        keys, pause, busy_at = None, 0.001, time.monotonic()
        try:
            while not self._closed.wait(pause):
                began = time.monotonic()
                with self._lock:
                    pending, known = list(self._pending), {*self._channels, self.rank}
                    if not pending and began - busy_at > _IDLE_SECONDS:
                        self._watcher = None
                        return
                for receive in pending:
                    busy_at = began
                    if receive.claim.source(0) is not None:
                        self.settle(receive)  # Its Work may have been dropped.
                    elif receive.out.is_cuda:
                        torch.cuda.set_device(receive.out.device)
                for peer in (peer for peer in self.ranks if pending and peer not in known):
                    if keys is None:
                        keys = KeySpace(self._store)
                        keys.use_own_connection(self.seconds)
                    if is_calling(keys, self._name, peer, self.rank):
                        open_channel(peer)
                # Spend at most a tenth of the time on the store, however large the group is.
                pause = max(min(pause * 1.5, 0.02), 10 * (time.monotonic() - began))
        except PeerLost:
            pass  # Without the store no new rank can connect, but connected ones can still send.
        except ShmTensorError as error:
            self.failure = self.failure or error
            self._watcher = None


@atexit.register
def _stop_watchers() -> None:
    for source in list(_instances):
        with contextlib.suppress(RuntimeError):
            source.close()
