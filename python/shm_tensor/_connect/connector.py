"""Makes a channel's endpoint, and runs its handshake on a thread.

connect() normally waits for the handshake. In a ring that could deadlock, with each rank waiting
for the next. So connect() returns early when the peer is itself waiting for another rank.
"""

import json
import os
import threading
import weakref
from datetime import timedelta

import torch.distributed as dist

from .._native.cuda import device_in_use
from .._native.dumps import dump_for, set_up_dumps
from .._native.extension import _C
from ..errors import IntegrityError, PeerLost, ShmTensorError, Timeout, with_context
from .handshake import Connection, Handshake, connect_to_self
from .options import Options
from .rendezvous import Rendezvous

_GRACE_SECONDS = 2
# The values of the native enum Fault. Any other error is 1.
_FAULTS: dict[type, int] = {PeerLost: 2, Timeout: 3, IntegrityError: 4, ValueError: 6}

# The last handshake thread for each pair of ranks and name. Two at once would overwrite each
# other's keys, so each waits for the one before.
_latest: "weakref.WeakValueDictionary[object, threading.Thread]" = weakref.WeakValueDictionary()
_latest_lock = threading.Lock()


class Connector:
    """Owns an endpoint, and the threads that connect and carry it, until it is closed."""

    def __init__(self, store: dist.Store, options: Options) -> None:
        self.options = options
        self.connection: Connection | None = None
        self.failure: BaseException | None = None
        self._pid = os.getpid()
        self._gpu = device_in_use()  # Read here: the current device is per thread.
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None
        set_up_dumps()
        is_self = options.rank == options.peer
        rendezvous = None if is_self else Rendezvous(store, options, self._cancelled)
        title = f"{options.label} {options.rank} -> {options.peer}"
        texts = (json.dumps(options.name), title, options.describe(), *options.why_absent())
        limits = (options.backlog_bytes, options.history_length, options.timeout)
        self.endpoint = _C.Endpoint(options.rank, options.peer, *limits, texts)
        if rendezvous is None:
            self._attach(connect_to_self(options))
            return
        with _latest_lock:
            arguments = (Handshake(rendezvous, self._gpu), _latest.get(rendezvous.identity))
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="shm_tensor connect", daemon=True
            )
            self._thread.start()
            _latest[rendezvous.identity] = self._thread

    def _run(self, handshake: Handshake, previous: threading.Thread | None) -> None:
        try:
            if previous is not None:
                previous.join(self.options.timeout)
            self._attach(handshake.run(self.endpoint.note_busy_peer))
        except BaseException as error:
            self.failure = _in_context(error, self.options)
            cause = getattr(error, "cause", str(error)).encode(errors="backslashreplace")
            self.endpoint.fail(_FAULTS.get(type(error), 1), cause, getattr(error, "remedy", ""))
            dump_for(error)
            if self.connection is not None:
                self.connection.finish(0)

    def _attach(self, connection: Connection) -> None:
        self.connection = connection
        details = (connection.verify, connection.id, connection.name, self._gpu)
        connection.transport.attach(self.endpoint, *details)

    @property
    def is_open(self) -> bool:
        return self.failure is None and self.endpoint.is_open()

    def wait(
        self, timeout: float | timedelta | None = None, *, or_peer_is_busy: bool = False
    ) -> None:
        """Waits for the handshake, and raises its error if it failed."""
        try:
            seconds = _C.to_seconds(timeout, self.options.timeout)
            self.endpoint.wait_connected(seconds, or_peer_is_busy)
        except (ShmTensorError, ValueError):
            if self.failure is None or self._cancelled.is_set():
                raise
            raise self.failure from None

    def wait_unless_peer_is_busy(self) -> None:
        """Waits for the handshake, or until the peer turns out to be waiting for another rank."""
        try:
            # The handshake has a deadline of its own, unless the store has hung.
            self.wait(self.options.timeout + _GRACE_SECONDS, or_peer_is_busy=True)
        except Timeout:
            if self.failure is not None:
                raise
            cause = f"timed out after {self.options.timeout:g} s: the store does not answer"
            raise Timeout(f"{self.options.describe()}: {cause}") from None

    def close(self, seconds: float, *, is_exit: bool = False) -> None:
        """Finishes pending sends and closes. A second thread that calls it waits for the first."""
        handshake_seconds = seconds  # A peer that is on its way to connect() needs this end.
        if self.options.in_background:  # This peer may never use the channel.
            is_needed = self.endpoint.is_sending()
            handshake_seconds = min(seconds, _C.LAST_CHANCE_SECONDS) if is_needed else 0
        try:
            self.endpoint.close(seconds, handshake_seconds, is_exit)
        except BaseException:
            self._end_threads(0)
            raise
        self._end_threads(seconds)

    def abort(self) -> None:
        """Closes at once, and drops what is unsent."""
        self.endpoint.abort()
        self._end_threads(0)

    def _end_threads(self, seconds: float) -> None:
        if os.getpid() != self._pid:
            return
        self._cancelled.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(0.5)
        if self.connection is not None:
            self.connection.finish(seconds)


def _in_context(error: BaseException, options: Options) -> BaseException:
    """Returns the handshake's error, with the two ranks and the name before its cause."""
    if isinstance(error, ShmTensorError):
        return with_context(error, options.describe())
    if isinstance(error, (ValueError, OSError)):
        kind = ValueError if isinstance(error, ValueError) else ShmTensorError
        return kind(f"{options.describe()}: {error}")
    return error
