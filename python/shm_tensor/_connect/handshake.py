"""Chooses a transport with the peer. Each is tested with real data, and both ranks agree."""

import contextlib
import functools
import secrets
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._native.cuda import device_in_use, warn_of_staging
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

    endpoint: _C.Endpoint
    id: str  # The same on both ranks.
    transport: str
    reasons: dict[str, str]  # Why each other transport is not used.
    finish: Callable[[float], None]  # Call it after closing the endpoint, with a timeout.
    ports: str = ""  # The two RDMA ports.

    def close(self, seconds: float) -> None:
        try:
            self.endpoint.close(seconds)
        except BaseException:
            self.finish(0)
            raise
        self.finish(seconds)


def native_config(options: Options, verify: bool) -> _C.EndpointConfig:
    return _C.EndpointConfig(
        options.rank,
        options.peer,
        options.pool_bytes,
        options.backlog_bytes,
        verify,
        options.timeout,
        options.pool_grows,
        options.history_length,
    )


def connect_to_self(options: Options) -> Connection:
    endpoint = _C.open_shm_to_self(native_config(options, options.verify))
    endpoint.expect_cuda(device_in_use(), functools.partial(_report_cuda_route, options))
    reasons = dict.fromkeys(TRANSPORTS[1:], "the peer is this rank")
    return Connection(endpoint, secrets.token_hex(16), "shm", reasons, lambda _: None)


def _log_connection(options: Options, connection: Connection) -> None:
    route = connection.transport + (f" ({connection.ports})" if connection.ports else "")
    if route == "distributed":
        route += f" (not rdma: {connection.reasons['rdma']})"
    if options.rank < options.peer:
        log.info(
            "shm_tensor: %s %d <-> %d uses %s", options.label, options.rank, options.peer, route
        )
    log.debug("shm_tensor: connected with %s; passed over: %s", options, connection.reasons)


def _report_cuda_route(options: Options, route: str, expects_ipc: bool) -> None:
    log.info(
        "shm_tensor: %s %d -> %d sends CUDA tensors %s",
        options.label,
        options.rank,
        options.peer,
        "by ipc" if route == "ipc" else route,
    )
    if expects_ipc and route != "ipc":
        warn_of_staging(route.removeprefix("staged: "))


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

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._options = rendezvous.options
        # Read on the caller's thread: the current device is per thread.
        self._gpu = device_in_use()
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
        on_route = functools.partial(_report_cuda_route, self._options)
        connection.endpoint.expect_cuda(self._gpu, on_route)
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
        self._secrets = _C.Secrets(bytes.fromhex(ours.secret), bytes.fromhex(theirs.secret))
        self._config = native_config(self._options, ours.verify or theirs.verify)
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
        self, name: str, endpoint: _C.Endpoint, finish: Callable[[float], None] = lambda _: None
    ) -> Connection:
        was_named = {self._rendezvous.ours.transport, self._rendezvous.peer_hello.transport} != {
            "auto"
        }
        untried = f"{name} was asked for" if was_named else f"{name} works and is faster"
        reasons = {
            other: self._reasons.get(other, untried) for other in TRANSPORTS if other != name
        }
        return Connection(endpoint, self._rendezvous.shared_nonce, name, reasons, finish)

    def _shm(self) -> Connection:
        control = self._local_socket("shm")
        return self._connected("shm", _C.open_shm(control, self._config, self._seconds_left()))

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
        endpoint, ports = _C.open_rdma(
            control, self._config, self._gpu, ip, place, self._seconds_left()
        )
        return replace(self._connected("rdma", endpoint), ports=ports)

    def _distributed(self) -> Connection:
        why_not_rdma = self._reasons.get("rdma")
        if why_not_rdma and "NCCL_IB_DISABLE" not in why_not_rdma and has_rdma_adapters():
            _warn_of_fallback(why_not_rdma)
        try:
            watch = self._local_socket("watch")
        except Unavailable:
            watch = _C.Socket()
        return self._connected("distributed", *open_relay(self._rendezvous, self._config, watch))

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
            nonlocal control
            if listener is None:
                seconds = min(self._seconds_left(), _DIAL_SECONDS)
                control = _C.Socket.call(host, port, self._secrets, seconds)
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
