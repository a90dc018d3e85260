"""Lets two ranks find each other, and exchange small values, through a torch.distributed store.

Every attempt has a random nonce, and succeeds only once each side has echoed the other's. So the
keys of an earlier attempt, even a killed one, cannot pair with this one.

The keys, under KeySpace's prefix:

- NAME/LOW-HIGH/hello/RANK: that rank's Hello, while it waits for the other.
- NONCE/echo: the Hello of the rank that has seen this nonce.
- NONCE/STEP: the outcome of a step of agree().
- NONCE/left: why that rank gave up.
- waiting/RANK: the pair for which that rank is blocked in connect().
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import torch.distributed as dist

from .._native.extension import _C
from .._native.process import seconds_from_boot_to_start
from ..errors import PeerLost, ShmTensorError, Timeout, Unavailable
from .options import Options
from .store import KeySpace

_T = TypeVar("_T")
# How long a restarted peer has to replace the Hello of its killed predecessor.
_RESTART_GRACE_SECONDS = 0.5
# The shortest timeout of a background handshake, counted from the peer's arrival.
_BACKGROUND_SECONDS = 60.0


@dataclass(frozen=True)
class Hello:
    """What a rank publishes in the store when it begins to connect."""

    version: int
    nonce: str
    secret: str
    network: str
    written: float  # Seconds since its host booted.
    transport: str
    pool_bytes: int
    verify: bool

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def socket_name(self) -> str:
        return f"shm_tensor.{self.nonce}"


def _network_id() -> str:
    """Returns an id that two processes share exactly if they see the same abstract sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return secrets.token_hex(16)


def _pair(name: str, rank: int, peer: int) -> str:
    return f"{quote(name, safe='', errors='surrogatepass')}/{min(rank, peer)}-{max(rank, peer)}"


def is_calling(keys: KeySpace, name: str, caller: int, callee: int) -> bool:
    """Whether `caller` is waiting for `callee` to open a channel of this name."""
    return bool(keys.get(f"{_pair(name, caller, callee)}/hello/{caller}"))


class Rendezvous:
    """One attempt to meet one peer. It is for one thread, and ends once `cancelled` is set."""

    def __init__(self, store: dist.Store, options: Options, cancelled: threading.Event) -> None:
        self.options = options
        self.ours = Hello(
            _C.PROTOCOL_VERSION,
            secrets.token_hex(16),
            secrets.token_hex(32),
            _network_id(),
            time.clock_gettime(time.CLOCK_BOOTTIME),
            options.transport,
            options.pool_bytes,
            options.verify,
        )
        self.theirs: Hello | None = None
        self._start = time.monotonic()
        self._cancelled = cancelled
        self._keys_read: set[str] = set()
        self._is_waiting = False
        self._pair = _pair(options.name, options.rank, options.peer)
        self._seconds = options.timeout
        self._keys = KeySpace(store)
        if options.in_background:
            self._seconds = max(options.timeout, _BACKGROUND_SECONDS)
            self._keys.use_own_connection(self._seconds)
        self.identity = (self._keys.prefix, self._pair, options.rank)

    def seconds_left(self) -> float:
        return max(self._start + self._seconds - time.monotonic(), 0.0)

    def meet(self, on_peer_busy: Callable[[], None]) -> Hello:
        """Publishes our Hello, and returns the peer's once each has echoed the other's.

        Calls `on_peer_busy` once if the peer is blocked in connect() with another rank. Raises
        PeerLost if the peer is known to be dead, and Timeout at the deadline.
        """
        rank, peer = self.options.rank, self.options.peer
        greeting = self.ours.encode()
        self.put(f"{self._pair}/hello/{rank}", greeting)
        self._set_waiting(not self.options.in_background)
        dead_since: dict[str, float] = {}

        began = time.monotonic()
        next_probe = began + 0.2

        def look() -> Hello | None:
            nonlocal next_probe
            if self.options.in_background:
                # No timeout until the peer arrives: each call that needs it has its own.
                self._start = time.monotonic()
            hello = self._read_hello(f"{self._pair}/hello/{peer}")
            hello = hello or self._read_hello(f"{self.ours.nonce}/echo")
            if self._is_waiting and self.get(f"waiting/{peer}") not in (b"", self._pair.encode()):
                self._set_waiting(False)
                self._keys.use_own_connection(self.seconds_left())
                on_peer_busy()
            if hello is None:
                if self.options.peer_is_gone is not None and time.monotonic() > next_probe:
                    next_probe = time.monotonic() + min(time.monotonic() - began, 10) / 2
                    if self.options.peer_is_gone(peer):
                        raise PeerLost(
                            "it is gone or has destroyed its process group",
                            "Look for the cause in that rank's log",
                        )
                return None
            self.put(f"{hello.nonce}/echo", greeting)
            if self._read_hello(f"{self.ours.nonce}/echo") == hello:
                return hello
            # A Hello older than this process is left over from before a restart of the job.
            if hello.written >= seconds_from_boot_to_start() and self._is_dead(hello):
                since = dead_since.setdefault(hello.nonce, time.monotonic())
                if time.monotonic() - since > _RESTART_GRACE_SECONDS:
                    self._keys.clear_if(f"{self._pair}/hello/{peer}", hello.encode())
                    raise self.peer_died()
            return None

        self.theirs = self._poll(look, *self.options.why_absent())
        self._set_waiting(False)
        # Clear our Hello, or a peer that reconnects would take it for a dead process's.
        self.put(f"{self._pair}/hello/{rank}", b"")
        return self.theirs

    def agree(self, step: str, action: Callable[[], Any]) -> Any:
        """Runs `action` on both ranks, and returns the peer's result, which travels as JSON.

        If `action` raises Unavailable on either rank, this raises it on both.
        """
        try:
            ours = {"result": action()}
        except Unavailable as error:
            ours = {"obstacle": str(error)}
        self.put(f"{self.ours.nonce}/{step}", json.dumps(ours).encode())
        key = f"{self.peer_hello.nonce}/{step}"
        theirs = json.loads(self.wait_for(lambda: self.get(key) or None))
        for rank, outcome in sorted({self.options.rank: ours, self.options.peer: theirs}.items()):
            if "obstacle" in outcome:
                where = "" if ours == theirs else f"on rank {rank}, "
                raise Unavailable(where + outcome["obstacle"])
        return theirs["result"]

    @property
    def shared_nonce(self) -> str:
        """An id of this rendezvous that is the same on both ranks."""
        return min(self.ours.nonce, self.peer_hello.nonce)

    @property
    def peer_hello(self) -> Hello:
        assert self.theirs is not None
        return self.theirs

    def wait_for(self, look: Callable[[], _T | None]) -> _T:
        """Polls `look` until it returns a value. Raises if the peer leaves or time runs out."""

        def look_or_give_up() -> _T | None:
            if (found := look()) is not None:
                return found
            try:
                self.check_peer()
            except PeerLost:
                if (found := look()) is None:  # It may have answered and then left.
                    raise
            return found

        return self._poll(look_or_give_up, "the peer stopped answering in the handshake")

    def check_peer(self) -> None:
        """Raises PeerLost if the peer has given up or died."""
        is_dead = self._is_dead(self.peer_hello)
        if reason := self.get(f"{self.peer_hello.nonce}/left"):
            raise PeerLost(f"it gave up: {reason.decode()}")
        if is_dead:
            raise self.peer_died()

    def leave(self, reason: str) -> None:
        """Tells the peer why this rank gives up."""
        with contextlib.suppress(PeerLost):
            self.put(f"{self.ours.nonce}/left", reason.encode(errors="replace") or b"interrupted")
            if self.theirs is None:
                self._set_waiting(False)
                self.put(f"{self._pair}/hello/{self.options.rank}", b"")

    def put(self, key: str, value: bytes) -> None:
        self._keys.put(key, value)

    def get(self, key: str) -> bytes:
        if value := self._keys.get(key):
            self._keys_read.add(key)
        return value

    def delete_keys(self) -> None:
        """Deletes the keys of this attempt that we have read, once the ranks are connected."""
        for key in self._keys_read:
            if key.startswith((self.ours.nonce, self.peer_hello.nonce)):
                self._keys.delete(key)

    def _poll(self, look: Callable[[], _T | None], cause: str, remedy: str = "") -> _T:
        began = time.monotonic()
        while (found := look()) is None:
            if self.seconds_left() == 0:
                raise Timeout(f"timed out after {self._seconds:g} s: {cause}", remedy)
            pause = min(max((time.monotonic() - began) / 10, 0.0005), 0.1, self.seconds_left())
            if self._cancelled.wait(pause):
                raise ShmTensorError("the channel was closed before it was connected")
        return found

    def _read_hello(self, key: str) -> Hello | None:
        if not (text := self.get(key)):
            return None
        fields = json.loads(text)
        if fields["version"] != self.ours.version:
            # Echo first, so that the peer learns why. Every version keeps this key, and the fields
            # "version" and "nonce".
            self.put(f"{fields['nonce']}/echo", self.ours.encode())
            raise ShmTensorError(
                f"the peer speaks protocol {fields['version']} and this rank protocol "
                f"{self.ours.version}",
                "Install the same shm-tensor on both",
            )
        return Hello(**fields)

    def _set_waiting(self, is_waiting: bool) -> None:
        if is_waiting != self._is_waiting:
            self.put(f"waiting/{self.options.rank}", self._pair.encode() if is_waiting else b"")
        self._is_waiting = is_waiting

    def _is_dead(self, hello: Hello) -> bool:
        """Whether the peer is on this host and its socket's name is free, which means it died."""
        if hello.network != self.ours.network:
            return False
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.bind("\0" + hello.socket_name)
        except OSError:
            return False
        return True

    def peer_died(self) -> PeerLost:
        return PeerLost("its process ended during connect", "Look for the cause in that rank's log")
