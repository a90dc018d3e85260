"""The fallback transport: two threads carry the channel's frames over a private gloo group.

Matching, flow control and timeouts stay in the native channel. They could not be left to gloo,
where a timeout breaks the connection and nothing interrupts a wait.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _C
from .errors import ShmTensorError, Timeout, Unavailable
from .rendezvous import Meeting

_DATA_TAG, _ABORT_TAG = 0, 1
# The carriers may idle for a whole run. It is the channel's callers that have deadlines.
_WHOLE_RUN = timedelta(days=3650)
_GOODBYE_SECONDS = 1.0


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


class _MeetingStore(dist.Store):
    """Gloo's own wait would lock the store against this process's other handshakes."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting
        self._prefix = min(meeting.ours.nonce, meeting.peer_hello.nonce) + "/gloo/"

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._meeting.put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return self._meeting.wait_for(lambda: self._meeting.get(self._prefix + key) or None)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class _Carrier:
    def __init__(self, meeting: Meeting, relay: _C.Relay) -> None:
        self._relay = relay
        self._other = int(meeting.options.rank < meeting.options.peer)
        self._store = _MeetingStore(meeting)
        limit = timedelta(seconds=max(meeting.seconds_left(), 0.01))
        try:
            self._group = dist.ProcessGroupGloo(self._store, 1 - self._other, 2, limit)
            self._probe(limit)
        except ShmTensorError:
            raise
        except RuntimeError as error:
            meeting.check_peer()
            if meeting.seconds_left() == 0:
                raise Timeout(f"timed out connecting through gloo: {_first_line(error)}") from None
            raise Unavailable(
                f"gloo cannot connect ({_first_line(error)}). Set GLOO_SOCKET_IFNAME to an "
                "interface that reaches the peer"
            ) from None
        self._threads: list[threading.Thread] = []

    def _probe(self, limit: timedelta) -> None:
        pattern = torch.arange(1024, device="cpu")
        echo = torch.zeros_like(pattern)
        sending = self._group.send([pattern], self._other, _DATA_TAG)
        self._group.recv([echo], self._other, _DATA_TAG).wait(limit)
        sending.wait(limit)
        if not torch.equal(pattern, echo):
            raise Unavailable("a test message arrived damaged")

    def start(self) -> None:
        for incoming in (True, False):
            thread = threading.Thread(
                target=self._carry, args=(incoming,), name="shm_tensor gloo", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def _carry(self, incoming: bool) -> None:
        batch = torch.zeros(_C.BATCH_BYTES, dtype=torch.uint8, device="cpu")
        move = self._group.recv if incoming else self._group.send
        try:
            while True:
                if not incoming and not self._relay.take(batch):
                    continue
                works = [move([batch], self._other, _DATA_TAG)]
                if incoming:
                    works.pop().wait(_WHOLE_RUN)
                for payload in self._relay.payloads(batch, incoming):
                    works.append(move([payload], self._other, _DATA_TAG))
                for work in works:
                    work.wait(_WHOLE_RUN)
                if self._relay.finish(batch, incoming):
                    return
        except RuntimeError as error:
            self._relay.lose(f"its process, host or link is down ({_first_line(error)})")

    def stop(self) -> None:
        """Waits briefly for the peer's goodbye, and then breaks the connection."""
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(_GOODBYE_SECONDS)
        if any(thread.is_alive() for thread in others):
            # A timeout fails all that is pending. Gloo offers no other way to do it.
            with contextlib.suppress(RuntimeError):
                nothing = torch.zeros(1, device="cpu")
                self._group.recv([nothing], self._other, _ABORT_TAG).wait(timedelta(milliseconds=1))
            for thread in others:
                thread.join(_GOODBYE_SECONDS)


def open_distributed(
    meeting: Meeting, terms: _C.Terms, watch: _C.Socket
) -> tuple[_C.Endpoint, Callable[[], None]]:
    """Returns the endpoint, and what to call once it is closed."""
    if not dist.is_gloo_available():
        raise Unavailable("this torch was built without gloo")
    relay = _C.Relay(meeting.ours.pool_bytes, meeting.peer_hello.pool_bytes, watch)
    carrier = _Carrier(meeting, relay)
    endpoint = relay.open(terms)
    carrier.start()
    return endpoint, carrier.stop
