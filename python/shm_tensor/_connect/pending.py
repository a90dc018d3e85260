"""Runs a channel's handshake on a thread, and queues operations until it ends.

connect() normally waits for the handshake. In a ring that could deadlock, with each rank waiting
for the next. So connect() returns early when the peer is itself waiting for another rank.
"""

import concurrent.futures
import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._native.dumps import dump_for, set_up_dumps
from .._native.extension import _C
from .._native.work import WithdrawableWork
from ..errors import ShmTensorError, Timeout, with_context
from .early_operation import EarlyOperation, error_text, state_after
from .handshake import Connection, Handshake, connect_to_self, native_config
from .options import Options
from .queued_work import QueuedWork, Start
from .rendezvous import Rendezvous, why_absent

_T = TypeVar("_T")
_State = _C.RecordState
_GRACE_SECONDS = 2

# The last handshake thread for each pair of ranks and name. Two at once would overwrite each
# other's keys, so each waits for the one before.
_latest: "weakref.WeakValueDictionary[object, threading.Thread]" = weakref.WeakValueDictionary()
_latest_lock = threading.Lock()


class PendingEnd:
    """Owns one end of a channel from the start of its handshake until it is closed.

    `result` is set once, to the connection or the handshake's error. The queued operations are
    started before that, in order, so no later call can overtake them.
    """

    def __init__(self, store: dist.Store, options: Options) -> None:
        self._options = options
        self._pid = os.getpid()
        self._lock = threading.Lock()  # Guards the queue, and the handshake's end.
        self._queue: list[QueuedWork[Any]] = []
        self._may_return = threading.Event()
        self._close_lock = threading.RLock()
        self._is_closing = self._is_closed = False
        self._cancel: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self.result: concurrent.futures.Future[Connection] = concurrent.futures.Future()
        set_up_dumps()
        if options.rank == options.peer:
            connection = connect_to_self(options)
            self._trace = _new_trace(options)
            self._succeed(connection)
            return
        rendezvous = Rendezvous(store, options)
        self._trace = _new_trace(options)
        self._cancel = rendezvous.cancel
        with _latest_lock:
            arguments = (Handshake(rendezvous), _latest.get(rendezvous.identity))
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="shm_tensor connect", daemon=True
            )
            self._thread.start()
            _latest[rendezvous.identity] = self._thread

    def _run(self, handshake: Handshake, previous: threading.Thread | None) -> None:
        """The handshake thread. It closes a connection that is made after close() was called."""
        try:
            if previous is not None:
                previous.join(self._options.timeout)
            connection = handshake.run(self._may_return.set)
            with self._lock:
                if not self._is_closed:
                    self._succeed(connection)
                    return
            connection.close(0)
            raise _closed()
        except BaseException as error:
            self._fail(_in_context(error, self._options))
        finally:
            self._cancel = lambda: None  # Drops the reference to the store.
            self._may_return.set()

    def _succeed(self, connection: Connection) -> None:
        self._trace.connect(connection.endpoint, connection.id, connection.transport)
        while self._queue:
            self._queue.pop(0).start(connection.endpoint)
        self.result.set_result(connection)

    def _fail(self, error: BaseException) -> None:
        try:
            state = _State.CLOSED if self._is_closed else state_after(error)
            self._trace.give_up(state, error_text(error))
            dump_for(error)
        finally:
            self.result.set_exception(error)

    @property
    def is_open(self) -> bool:
        failed = self.result.done() and not self.has_succeeded()
        return os.getpid() == self._pid and not self._is_closing and not failed

    @property
    def trace(self) -> _C.ChannelTrace:
        self._refuse_forked_child()
        return self._trace

    def has_ended(self) -> bool:
        return self.result.done()

    def wait_unless_peer_is_busy(self) -> None:
        """Waits for the handshake, or until the peer turns out to be waiting for another rank."""
        if self._options.in_background:
            return
        with self.blocking() as operation:
            operation.note(_State.WAITING)
            # The handshake has a deadline of its own, unless the store has hung.
            if not self._may_return.wait(self._options.timeout + _GRACE_SECONDS):
                raise Timeout(
                    f"{self._options.describe()}: timed out after {self._options.timeout:g} s: the "
                    "store does not answer"
                )
            if self.result.done():
                self.result.result()

    def connection(self, timeout: float | timedelta | None = None) -> Connection:
        """Waits for the handshake. Returns the connection, or raises the handshake's error."""
        seconds = _C.to_seconds(timeout, self._options.timeout)
        if not self.result.done():
            with self.blocking() as operation:
                self.seconds_after_handshake(seconds, operation)
        return self.result.result()

    def seconds_after_handshake(
        self, timeout: float | timedelta | None, operation: EarlyOperation
    ) -> float:
        """Waits for the handshake on behalf of `operation`. Returns what is left of the timeout."""
        seconds = _C.to_seconds(timeout, self._options.timeout)
        if self.result.done():
            self.result.result()
            return seconds
        self.check_usable()
        began = time.monotonic()
        operation.note(_State.WAITING)
        with operation.profiled("wait_"):
            has_ended = concurrent.futures.wait([self.result], seconds).done
        if not has_ended:
            error = self._timeout_error(operation, seconds)
            operation.note(_State.TIMEOUT, error)
            dump_for(error)
            raise error
        self.result.result()
        return max(seconds - (time.monotonic() - began), 0.0)

    def remove_queued(self, work: QueuedWork[Any]) -> bool:
        """Removes a queued operation. Returns False if it has started or another is behind it."""
        with self._lock:
            if work not in self._queue:
                return False
            later = self._queue[self._queue.index(work) + 1 :]
            if any(map(work.must_precede, later)):
                return False
            self._queue.remove(work)
            work.operation.withdraw()
            return True

    def close(self, seconds: float, /) -> None:
        """Flushes pending sends and closes. A second thread that calls it waits for the first."""
        if os.getpid() != self._pid:
            return
        if not self._close_lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            raise Timeout(
                f"{self._options.describe()}: timed out after {seconds:g} s: another thread is "
                "still closing the channel"
            )
        try:
            if not self._is_closing:
                self._is_closing = True
                self._flush_and_close(seconds)
        finally:
            self._close_lock.release()

    def abort(self) -> None:
        """Closes at once, and drops what is unsent."""
        if os.getpid() == self._pid and not self._is_closing:
            self._is_closing = True
            if (connection := self._stop_handshake()) is not None:
                connection.endpoint.abort()
                connection.close(0)

    def _flush_and_close(self, seconds: float) -> None:
        """Gives an unfinished handshake time to end, and then closes the connection.

        Raises Timeout if there never was one, and sends were queued.
        """
        handshake_seconds = seconds  # A peer that is on its way to connect() needs this end.
        if self._options.in_background:
            # This peer may never use the channel.
            handshake_seconds = (
                min(seconds, _C.LAST_CHANCE_SECONDS) if self._has_queued_sends() else 0
            )
        try:
            concurrent.futures.wait([self.result], handshake_seconds)
        except BaseException:
            seconds = 0
            raise
        finally:
            is_unsent = self._has_queued_sends()
            if (connection := self._stop_handshake()) is not None:
                connection.close(seconds)
        if connection is None and is_unsent:
            raise Timeout(
                f"{self._options.describe()}: it never connected, and tensors are unsent",
                "Check that each send has its receive",
            )

    def _stop_handshake(self) -> Connection | None:
        """Cancels the handshake and empties the queue. Returns the connection, if it was made."""
        with self._lock:
            self._is_closed = True
            self._queue.clear()
            if self.has_succeeded():
                return self.result.result()
        self._cancel()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(0.5)
        return None

    def post(
        self, start: Start[_T], out: torch.Tensor | None, **details: Any
    ) -> WithdrawableWork[_T]:
        """Queues `start` for the end of the handshake, or runs it now if that has ended.

        `details` are the arguments of EarlyOperation.
        """
        self.check_usable()
        if not self.result.done():
            operation = EarlyOperation(self._trace, self._options.peer, **details)
            work = None
            try:
                work = QueuedWork(self, start, out, operation)
                with operation.profiled("i"), self._lock:
                    if not self.result.done():
                        self._queue.append(work)
                        return work
            except BaseException:  # As from a signal handler. The caller will not get the work.
                if work is not None:
                    work._withdraw()
                operation.forget()
                raise
            operation.forget()
        return start(self.connection().endpoint)

    @contextlib.contextmanager
    def blocking(self, **details: Any) -> Iterator[EarlyOperation]:
        """Records a blocking call while it waits for the handshake. A failure stays recorded."""
        operation = EarlyOperation(self.trace, self._options.peer, **details)
        try:
            yield operation
        except BaseException as error:
            operation.end(state_after(error), error)
            dump_for(error)
            raise
        operation.forget()

    def _timeout_error(self, operation: EarlyOperation, seconds: float) -> Timeout:
        options, is_transfer = self._options, operation.tag is not None
        where = (
            f"rank {options.rank}, {operation.describe()}" if is_transfer else options.describe()
        )
        cause, remedy = why_absent(options, is_transfer)
        return Timeout(f"{where}: timed out after {seconds:g} s: {cause}", remedy)

    def _has_queued_sends(self) -> bool:
        return any(work.operation.is_send for work in list(self._queue))

    def has_succeeded(self) -> bool:
        return self.result.done() and self.result.exception() is None

    def check_usable(self) -> None:
        self._refuse_forked_child()
        if self._is_closing:
            raise _closed()

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._pid:
            raise ShmTensorError(
                "a channel cannot be used in a forked child", "Use it in the process that connected"
            )


def _new_trace(options: Options) -> _C.ChannelTrace:
    return _C.ChannelTrace(native_config(options, options.verify), json.dumps(options.name))


def _closed() -> ShmTensorError:
    return ShmTensorError("the channel is closed", "Connect again")


def _in_context(error: BaseException, options: Options) -> BaseException:
    """Returns the handshake's error, with the two ranks and the name before its cause."""
    if isinstance(error, ShmTensorError):
        return with_context(error, options.describe())
    if isinstance(error, (ValueError, OSError)):
        kind = ValueError if isinstance(error, ValueError) else ShmTensorError
        return kind(f"{options.describe()}: {error}")
    return error
