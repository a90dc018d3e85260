"""How two ranks find each other, and trade small values, through a torch.distributed store.

Every attempt has a random nonce, and a meeting holds only once each side has echoed the other's.
So what an earlier attempt left in the store, even a killed one, cannot pair with this one.
"""

import contextlib
import errno
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import torch.distributed as dist

from .._native.extension import _C
from ..errors import PeerLost, ShmTensorError, Timeout, Unavailable
from .options import Options

_T = TypeVar("_T")
# How long a restarted peer has to replace the greeting of its killed predecessor.
_RESTART_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Hello:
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
    """Equal for two processes exactly if they see the same abstract sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return secrets.token_hex(16)


def _process_start() -> float:
    try:
        ticks = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]
    except OSError:
        return 0.0
    return int(ticks) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except ShmTensorError:
        raise
    except RuntimeError as error:
        if os.strerror(errno.EMFILE) in str(error):
            raise ShmTensorError(
                "cannot use the store: too many open files. Raise the limit with `ulimit -n`"
            ) from None
        raise PeerLost(
            f"the store does not answer ({str(error).splitlines()[0]}). The process that "
            "hosts it, usually rank 0 or torchrun, has probably ended"
        ) from None


class Meeting:
    """One attempt to meet one peer. Every method but cancel() is for one thread."""

    def __init__(self, store: dist.Store, options: Options) -> None:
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
        self._cancelled = threading.Event()
        self._is_waiting = False
        low, high = sorted((options.rank, options.peer))
        self._pair = f"{quote(options.name, safe='', errors='surrogatepass')}/{low}-{high}"
        # A prefix cannot be read back, so a random one stands for it in the store underneath.
        with _store_errors():
            space = store.compare_set("shm_tensor", "", secrets.token_hex(8))
        self._space = f"shm_tensor/{space.decode()}/"
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._store = store
        if options.in_background:
            self._use_own_connection()
        self.identity = (self._space, self._pair, options.rank)

    def cancel(self) -> None:
        self._cancelled.set()

    def seconds_left(self) -> float:
        return max(self._start + self.options.timeout - time.monotonic(), 0.0)

    def meet(self, on_detour: Callable[[], None]) -> Hello:
        """Waits for the peer. Calls `on_detour` once if the peer is itself waiting for another."""
        rank, peer = self.options.rank, self.options.peer
        greeting = self.ours.encode()
        self.put(f"{self._pair}/hello/{rank}", greeting)
        self._set_waiting(not self.options.in_background)
        dead_since: dict[str, float] = {}

        def look() -> Hello | None:
            hello = self._read_hello(f"{self._pair}/hello/{peer}")
            hello = hello or self._read_hello(f"{self.ours.nonce}/echo")
            if self._is_waiting and self.get(f"waiting/{peer}") not in (b"", self._pair.encode()):
                self._set_waiting(False)
                self._use_own_connection()
                on_detour()
            if hello is None:
                return None
            self.put(f"{hello.nonce}/echo", greeting)
            if self._read_hello(f"{self.ours.nonce}/echo") == hello:
                return hello
            # A greeting older than this process is left from before a restart of the job.
            if hello.written >= _process_start() and self._is_dead(hello):
                since = dead_since.setdefault(hello.nonce, time.monotonic())
                if time.monotonic() - since > _RESTART_GRACE_SECONDS:
                    self._forget(hello)
                    raise self._died()
            return None

        self.theirs = self._poll(
            look,
            f"rank {peer} has not called connect({rank}, name={self.options.name!r}). Check that "
            "it gets there and uses the same store, or pass a longer timeout",
        )
        self._set_waiting(False)
        # Withdrawn, or a peer that reconnects would take it for that of a dead process.
        self.put(f"{self._pair}/hello/{rank}", b"")
        return self.theirs

    def agree(self, step: str, action: Callable[[], Any]) -> Any:
        """Runs `action` on both ranks, and returns the peer's result, which must suit JSON.

        If it raises Unavailable on either rank, this does on both.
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
    def peer_hello(self) -> Hello:
        assert self.theirs is not None
        return self.theirs

    def wait_for(self, look: Callable[[], _T | None]) -> _T:
        """Polls `look` for as long as the peer stays in the handshake."""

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
        is_dead = self._is_dead(self.peer_hello)
        if farewell := self.get(f"{self.peer_hello.nonce}/left"):
            raise PeerLost(f"it gave up: {farewell.decode()}")
        if is_dead:
            raise self._died()

    def leave(self, reason: str) -> None:
        with contextlib.suppress(PeerLost):
            self.put(f"{self.ours.nonce}/left", reason.encode(errors="replace") or b"interrupted")
            if self.theirs is None:
                self._set_waiting(False)
                self.put(f"{self._pair}/hello/{self.options.rank}", b"")

    def put(self, key: str, value: bytes) -> None:
        with _store_errors():
            self._store.set(self._space + key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        """Empty if it is not there. A blocking get would hold up every other user of the store."""
        with _store_errors():
            key = self._space + key
            return self._store.get(key) if self._store.check([key]) else b""

    def _poll(self, look: Callable[[], _T | None], why_timeout: str) -> _T:
        began = time.monotonic()
        while (found := look()) is None:
            if self.seconds_left() == 0:
                raise Timeout(f"timed out after {self.options.timeout:g} s: {why_timeout}")
            pause = min(max((time.monotonic() - began) / 10, 0.0005), 0.1, self.seconds_left())
            if self._cancelled.wait(pause):
                raise ShmTensorError("the channel was closed before it was connected")
        return found

    def _read_hello(self, key: str) -> Hello | None:
        if not (text := self.get(key)):
            return None
        fields = json.loads(text)
        if fields["version"] != self.ours.version:
            # So that it learns why. Every version keeps these two fields and keys.
            self.put(f"{fields['nonce']}/echo", self.ours.encode())
            raise ShmTensorError(
                f"the peer speaks protocol {fields['version']} and this rank protocol "
                f"{self.ours.version}. Install the same shm-tensor on both"
            )
        return Hello(**fields)

    def _forget(self, hello: Hello) -> None:
        key = f"{self._space}{self._pair}/hello/{self.options.peer}"
        with _store_errors():
            self._store.compare_set(key, hello.encode().decode(), "")

    def _set_waiting(self, is_waiting: bool) -> None:
        if is_waiting != self._is_waiting:
            self.put(f"waiting/{self.options.rank}", self._pair.encode() if is_waiting else b"")
        self._is_waiting = is_waiting

    def _use_own_connection(self) -> None:
        """The caller is about to go on, and a wait of its own would lock the shared connection."""
        if isinstance(self._store, dist.TCPStore):
            with _store_errors():
                limit = timedelta(seconds=max(self.seconds_left(), 1))
                self._store = dist.TCPStore(self._store.host, self._store.port, timeout=limit)

    def _is_dead(self, hello: Hello) -> bool:
        """On one host, a peer lives for as long as its socket's name is taken."""
        if hello.network != self.ours.network:
            return False
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.bind("\0" + hello.socket_name)
        except OSError:
            return False
        return True

    def _died(self) -> PeerLost:
        return PeerLost("its process ended during connect. Look for the cause in that rank's log")
