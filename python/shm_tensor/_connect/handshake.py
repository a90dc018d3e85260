"""Chooses a transport with the peer. Each is tested with real data, and both ranks agree."""

import contextlib
import functools
import secrets
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from .._native.extension import _C
from .._settings import TRANSPORTS, log
from ..errors import NoTransport, Unavailable
from .gloo_relay import open_relay
from .options import Options
from .placement import has_rdma_adapters, local_rank, route_to_master
from .rendezvous import Rendezvous

_DIAL_SECONDS = 20.0


@dataclass(frozen=True)
class Connection:
    """The result of a handshake."""

    transport: _C.Transport
    name: str
    id: str  # The same on both ranks.
    verify: bool
    reasons: dict[str, str]  # Why each other transport is not used.
    finish: Callable[[float], None]  # Call it after closing the endpoint, with a timeout.


def connect_to_self(options: Options) -> Connection:
    transport = _C.open_shm(None, options.pool_bytes, options.pool_grows, True, 0)
    reasons = dict.fromkeys(TRANSPORTS[1:], "the peer is this rank")
    id_ = secrets.token_hex(16)
    return Connection(transport, "shm", id_, options.verify, reasons, lambda _: None)


def _log_connection(options: Options, connection: Connection) -> None:
    ports = connection.transport.ports
    route = connection.name + (f" ({ports})" if ports else "")
    if route == "distributed":
        route += f" (not rdma: {connection.reasons['rdma']})"
    if options.rank < options.peer:
        log.info(
            "shm_tensor: %s %d <-> %d uses %s", options.label, options.rank, options.peer, route
        )
    log.debug("shm_tensor: connected with %s; passed over: %s", options, connection.reasons)


@functools.cache
def _warn_of_fallback(reason: str) -> None:
    warnings.warn(
        f"this host has RDMA adapters, but shm_tensor cannot use them: {reason}. "
        "Falling back to torch.distributed, which is slower",
        stacklevel=1,
    )


class Handshake:
    """Connects to one peer. Both ranks run the same steps, and the lower rank listens.

    After the rendezvous it tries each transport in turn. An attempt raises Unavailable on both
    ranks or on neither, so both fall back together. Any other error ends the handshake.
    """

    def __init__(self, rendezvous: Rendezvous, gpu: int) -> None:
        self._rendezvous = rendezvous
        self._options = rendezvous.options
        self._gpu = gpu
        self._listens = self._options.rank < self._options.peer
        self._cleanup = contextlib.ExitStack()
        self._reasons: dict[str, str] = {}

    def run(self, on_peer_busy: Callable[[], None]) -> Connection:
        """Meets the peer and connects. On a failure it tells the peer why, and raises."""
        with self._cleanup:
            # Both ranks listen: while the name is bound, the peer knows that we are alive.
            self._local = self._listen(self._rendezvous.ours.socket_name, is_ip=False)
            try:
                self._rendezvous.meet(on_peer_busy)
                connection = self._choose()
            except Exception as error:
                self._rendezvous.leave(str(error))
                raise
        self._rendezvous.delete_keys()
        _log_connection(self._options, connection)
        return connection

    def _choose(self) -> Connection:
        """Connects by the transport that either rank has named, or else by the first that works."""
        ours, theirs = self._rendezvous.ours, self._rendezvous.peer_hello
        named = {ours.transport, theirs.transport} - {"auto"}
        if len(named) > 1:
            raise ValueError(
                f"it asks for transport={theirs.transport!r} and this rank for "
                f"{ours.transport!r}. Pass the same on both"
            )
        self._secrets = bytes.fromhex(ours.secret + theirs.secret)
        attempts = {"shm": self._shm, "rdma": self._rdma, "distributed": self._distributed}
        for name in named or TRANSPORTS:
            try:
                return attempts[name]()
            except Unavailable as error:
                self._reasons[name] = str(error)
        failures = "; ".join(f"{name}: {why}" for name, why in self._reasons.items())
        remedy = "A named transport never falls back; 'auto' does" if named else ""
        failure = NoTransport(f"no transport works. {failures}", remedy)
        failure.reasons = self._reasons
        raise failure

    def _connected(
        self, name: str, transport: _C.Transport, finish: Callable[[float], None] = lambda _: None
    ) -> Connection:
        ours, theirs = self._rendezvous.ours, self._rendezvous.peer_hello
        was_named = {ours.transport, theirs.transport} != {"auto"}
        untried = f"{name} was asked for" if was_named else f"{name} works and is faster"
        reasons = {
            other: self._reasons.get(other, untried) for other in TRANSPORTS if other != name
        }
        verify = ours.verify or theirs.verify
        return Connection(transport, name, self._rendezvous.shared_nonce, verify, reasons, finish)

    def _shm(self) -> Connection:
        control, pool = (
            self._local_socket("shm"),
            (self._options.pool_bytes, self._options.pool_grows),
        )
        return self._connected(
            "shm", _C.open_shm(control, *pool, self._listens, self._seconds_left())
        )

    def _rdma(self) -> Connection:
        ip, listener = "", None

        def prepare() -> tuple[str, int]:
            nonlocal ip, listener
            _C.describe_rdma_port(self._gpu, "")
            ip = self._options.ip or _C.choose_local_ip(route_to_master())
            listener = self._listen(ip, is_ip=True) if self._listens else None
            return ip, listener.port() if listener else 0

        host, port = self._rendezvous.agree("rdma-port", prepare)
        control = self._socket("rdma", listener, host, port)
        place = local_rank(self._gpu if self._gpu >= 0 else self._options.rank) % (1 << 16)
        where = (self._listens, self._gpu, ip, place)
        transport = _C.open_rdma(control, self._options.pool_bytes, *where, self._seconds_left())
        return self._connected("rdma", transport)

    def _distributed(self) -> Connection:
        why_not_rdma = self._reasons.get("rdma")
        if why_not_rdma and "NCCL_IB_DISABLE" not in why_not_rdma and has_rdma_adapters():
            _warn_of_fallback(why_not_rdma)
        try:
            watch = self._local_socket("watch")
        except Unavailable:
            watch = _C.Socket()
        return self._connected("distributed", *open_relay(self._rendezvous, watch))

    def _listen(self, where: str, *, is_ip: bool) -> _C.Listener:
        listener = _C.Listener(where, is_ip)
        self._cleanup.callback(listener.close)
        return listener

    def _local_socket(self, step: str) -> _C.Socket:
        listener = self._local if self._listens else None
        return self._socket(step, listener, self._rendezvous.peer_hello.socket_name, 0)

    def _socket(self, step: str, listener: _C.Listener | None, host: str, port: int) -> _C.Socket:
        """Returns an authenticated socket. The rank without a `listener` dials the one with it."""
        control = _C.Socket()

        def call() -> None:
            if listener is None:
                control.call(host, port, self._secrets, min(self._seconds_left(), _DIAL_SECONDS))
                self._cleanup.callback(control.close)

        self._rendezvous.agree(step, call)
        if listener is None:
            control.await_admission(self._secrets, self._seconds_left())
        else:
            control = self._rendezvous.wait_for(lambda: listener.admit(self._secrets, 0.05))
            self._cleanup.callback(control.close)
        return control

    def _seconds_left(self) -> float:
        return self._rendezvous.seconds_left()
