"""The fallback transport: two threads carry the channel's frames over a private gloo group.

Matching, flow control and timeouts stay in the native channel. They could not be left to gloo,
where a timeout breaks the connection and nothing interrupts a wait.
"""

import concurrent.futures
import contextlib
import hmac
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native.extension import _C
from ..errors import ShmTensorError, Timeout, Unavailable
from .rendezvous import Rendezvous

_TEST_TAG, _ABORT_TAG = 0, 1
_CONNECT_SECONDS = 60.0
_CLOSE_SECONDS = 1.0


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _as_tensor(data: bytearray) -> torch.Tensor:
    """Wraps bytes in a tensor without running a kernel.

    The first kernel sets up torch's thread pool. After a fork, two threads cannot safely do that at
    once.
    """
    return torch.frombuffer(data, dtype=torch.uint8)


class _RendezvousStore(dist.Store):
    """A store for gloo's own setup, which polls for keys through the rendezvous.

    A blocking wait would lock the real store against this process's other handshakes.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous
        self._prefix = rendezvous.shared_nonce + "/gloo/"

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._rendezvous.put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return self._rendezvous.wait_for(lambda: self._rendezvous.get(self._prefix + key) or None)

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


def _connect_gloo(rendezvous: Rendezvous, other: int, connected: threading.Event) -> Any:
    """Creates the two-rank gloo group, and returns it once the secrets have gone both ways.

    Gloo accepts any connection, so they show both that it works and that the peer is at its end.
    """
    store = _RendezvousStore(rendezvous)
    limit = timedelta(seconds=min(max(rendezvous.seconds_left(), 0.01), _CONNECT_SECONDS))
    pattern, expected = (
        bytearray(hello.secret.encode() * 128) for hello in (rendezvous.peer_hello, rendezvous.ours)
    )
    echo = bytearray(len(pattern))
    try:
        group = _gloo_pair(store, 1 - other, limit, rendezvous.options.ip)
        # From here on, a peer that leaves the rendezvous has merely finished first.
        connected.set()
        sending = group.send([_as_tensor(pattern)], other, _TEST_TAG)
        group.recv([_as_tensor(echo)], other, _TEST_TAG).wait(limit)
        sending.wait(limit)
    except ShmTensorError:
        raise
    except RuntimeError as error:
        time.sleep(0.05)  # A dying process closes its sockets one by one.
        rendezvous.check_peer()
        if rendezvous.seconds_left() == 0:
            raise Timeout(f"timed out connecting through gloo: {_first_line(error)}") from None
        raise Unavailable(
            f"gloo cannot connect ({_first_line(error)})",
            "Set GLOO_SOCKET_IFNAME to an interface that reaches the peer",
        ) from None
    if not hmac.compare_digest(echo, expected):
        raise Unavailable("a test message arrived damaged, or not from the peer")
    return group


def _connect_gloo_unless_peer_dies(rendezvous: Rendezvous, other: int, relay: _C.Relay) -> Any:
    """Runs _connect_gloo on another thread, and raises PeerLost if the peer dies meanwhile.

    Gloo itself would wait for a dead peer until its timeout.
    """
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    connected = threading.Event()

    def connect() -> None:
        try:
            outcome.set_result(_connect_gloo(rendezvous, other, connected))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=connect, name="shm_tensor connect", daemon=True).start()
    rendezvous.wait_for(lambda: connected.wait(0.05) or outcome.done() or None)
    # Watch our own socket: a forked child of a dead peer keeps gloo's open.
    while not concurrent.futures.wait([outcome], 0.05).done:
        if relay.peer_hung_up() and not concurrent.futures.wait([outcome], _CLOSE_SECONDS).done:
            raise rendezvous.peer_died()
    return outcome.result()


class _RelayThreads:
    """The two threads that run a relay's receive and send loops."""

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
        """Waits briefly for the peer's last batch, and then breaks the connection."""
        group, self._group = self._group, None
        if group is None:
            return
        try:
            self._join(min(seconds, _CLOSE_SECONDS))
        finally:
            if any(thread.is_alive() for thread in self._threads):
                # A timeout fails all pending transfers. Gloo has no other way to abort them.
                with contextlib.suppress(RuntimeError):
                    nothing = _as_tensor(bytearray(1))
                    group.recv([nothing], self._other, _ABORT_TAG).wait(timedelta(milliseconds=1))
                self._join(_CLOSE_SECONDS)

    def _join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


def open_relay(
    rendezvous: Rendezvous, watch: _C.Socket
) -> tuple[_C.Transport, Callable[[float], None]]:
    """Connects the relay. Returns the transport, and the function to call after closing it.

    `watch` is a socket to the peer, whose closing reports its death. It may be empty.
    """
    if not dist.is_gloo_available():
        raise Unavailable("this torch was built without gloo")
    options = rendezvous.options
    other = int(options.rank < options.peer)
    relay = _C.Relay(
        options.pool_bytes, rendezvous.peer_hello.pool_bytes, options.pool_grows, watch
    )
    group = _connect_gloo_unless_peer_dies(rendezvous, other, relay)
    return relay.open(), _RelayThreads(relay, group, other).stop
