"""The fallback transport: two threads carry the channel's frames over a private gloo group.

Matching, flow control and timeouts stay in the native channel. They could not be left to gloo,
where a timeout breaks the connection and nothing interrupts a wait.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native.extension import _C
from ..errors import ShmTensorError, Timeout, Unavailable
from .rendezvous import Meeting

_TEST_TAG, _ABORT_TAG = 0, 1
_CONNECT_SECONDS = 60.0
_GOODBYE_SECONDS = 1.0


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _as_tensor(data: bytearray) -> torch.Tensor:
    """Wraps bytes without running a kernel.

    A first kernel sets up torch's thread pool, which after a fork is unsafe for two at once.
    """
    return torch.frombuffer(data, dtype=torch.uint8)


class _MeetingStore(dist.Store):
    """Gloo's own wait would lock the store against this process's other handshakes."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting
        self._prefix = meeting.shared_nonce + "/gloo/"

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._meeting.put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return self._meeting.wait_for(lambda: self._meeting.get(self._prefix + key) or None)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _gloo_pair(store: dist.Store, rank: int, limit: timedelta, ip: str | None) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if ip is None:
        return gloo(store, rank, 2, limit)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=ip)], limit
    return gloo(store, rank, 2, options)


def _connect_gloo(meeting: Meeting, other: int, connected: threading.Event) -> Any:
    """Returns the group, once a known pattern has crossed it both ways."""
    store = _MeetingStore(meeting)
    limit = timedelta(seconds=min(max(meeting.seconds_left(), 0.01), _CONNECT_SECONDS))
    pattern = bytearray(range(251)) * 32
    echo = bytearray(len(pattern))
    try:
        group = _gloo_pair(store, 1 - other, limit, meeting.options.ip)
        # From here a peer that leaves the meeting has merely finished first.
        connected.set()
        sending = group.send([_as_tensor(pattern)], other, _TEST_TAG)
        group.recv([_as_tensor(echo)], other, _TEST_TAG).wait(limit)
        sending.wait(limit)
    except ShmTensorError:
        raise
    except RuntimeError as error:
        time.sleep(0.05)  # A dying process closes its sockets one by one.
        meeting.check_peer()
        if meeting.seconds_left() == 0:
            raise Timeout(f"timed out connecting through gloo: {_first_line(error)}") from None
        raise Unavailable(
            f"gloo cannot connect ({_first_line(error)})",
            "Set GLOO_SOCKET_IFNAME to an interface that reaches the peer",
        ) from None
    if pattern != echo:
        raise Unavailable("a test message arrived damaged")
    return group


def _connect_gloo_unless_peer_dies(meeting: Meeting, other: int, relay: _C.Relay) -> Any:
    """Gloo would wait out its timeout for a dead peer's call, so it waits on another thread."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    connected = threading.Event()

    def connect() -> None:
        try:
            outcome.set_result(_connect_gloo(meeting, other, connected))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=connect, name="shm_tensor connect", daemon=True).start()
    meeting.wait_for(lambda: connected.wait(0.05) or outcome.done() or None)
    # A child of a dead peer keeps gloo's socket open, so ours is watched instead.
    while not concurrent.futures.wait([outcome], 0.05).done:
        if relay.peer_hung_up() and not concurrent.futures.wait([outcome], _GOODBYE_SECONDS).done:
            raise meeting.peer_died()
    return outcome.result()


class _Carriers:
    def __init__(self, relay: _C.Relay, group: Any, other: int) -> None:
        self._group = group
        self._other = other
        self._threads = [
            threading.Thread(
                target=relay.carry, args=(group, other, incoming), name="shm_tensor", daemon=True
            )
            for incoming in (True, False)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self, seconds: float) -> None:
        """Waits briefly for the peer's goodbye, and then breaks the connection."""
        group, self._group = self._group, None
        if group is None:
            return
        try:
            self._join(min(seconds, _GOODBYE_SECONDS))
        finally:
            if any(thread.is_alive() for thread in self._threads):
                # A timeout fails all that is pending. Gloo offers no other way to do it.
                with contextlib.suppress(RuntimeError):
                    nothing = _as_tensor(bytearray(1))
                    group.recv([nothing], self._other, _ABORT_TAG).wait(timedelta(milliseconds=1))
                self._join(_GOODBYE_SECONDS)

    def _join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


def open_distributed(
    meeting: Meeting, terms: _C.Terms, watch: _C.Socket
) -> tuple[_C.Endpoint, Callable[[float], None]]:
    """Returns the endpoint, and what to call once it is closed."""
    if not dist.is_gloo_available():
        raise Unavailable("this torch was built without gloo")
    other = int(meeting.options.rank < meeting.options.peer)
    relay = _C.Relay(terms, meeting.peer_hello.pool_bytes, watch)
    group = _connect_gloo_unless_peer_dies(meeting, other, relay)
    endpoint = relay.open(terms)
    return endpoint, _Carriers(relay, group, other).stop
