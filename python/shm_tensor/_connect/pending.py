"""A channel's end while its handshake runs, on a thread of its own.

connect() normally waits for the handshake. But in a ring each rank may be waiting for the next,
so it returns early when the peer is itself waiting for somebody else. Until the peer arrives,
this class takes the native endpoint's place.
"""

import concurrent.futures
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch

from .._native.extension import _C
from .._native.work import Work
from .._settings import log
from ..errors import ShmTensorError, Timeout
from .handshake import Connection, Handshake
from .options import Options
from .rendezvous import Meeting

_T = TypeVar("_T")
_Start = Callable[[_C.Endpoint], Work[_T]]
_GRACE_SECONDS = 2
_COUNTS = ("messages_sent", "messages_received", "bytes_sent", "bytes_received", "copies")

# Two handshakes under one name would overwrite each other's keys, so they take turns.
_latest: "weakref.WeakValueDictionary[object, threading.Thread]" = weakref.WeakValueDictionary()
_latest_lock = threading.Lock()


def _log_connection(options: Options, connection: Connection) -> None:
    route = connection.transport
    if route == "distributed":
        route += f" (not rdma: {connection.reasons['rdma']})"
    if options.rank < options.peer:
        log.info(
            "shm_tensor: %s %d <-> %d uses %s", options.label, options.rank, options.peer, route
        )
    log.debug("shm_tensor: connected with %s; passed over: %s", options, connection.reasons)


class Connecting:
    def __init__(self, meeting: Meeting) -> None:
        self._options = meeting.options
        self._pid = os.getpid()
        self._deadline = time.monotonic() + meeting.seconds_left()
        self._cancel: Callable[[], None] = meeting.cancel
        self._lock = threading.Lock()
        self._queue: list[_QueuedWork[Any]] = []
        self._may_return = threading.Event()
        self._is_closed = False
        self._has_queued_sends = False
        self.result: concurrent.futures.Future[Connection] = concurrent.futures.Future()
        with _latest_lock:
            arguments = (Handshake(meeting), _latest.get(meeting.identity))
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="shm_tensor connect", daemon=True
            )
            self._thread.start()
            _latest[meeting.identity] = self._thread

    def _run(self, handshake: Handshake, previous: threading.Thread | None) -> None:
        try:
            if previous is not None:
                previous.join(self._options.timeout)
            connection = handshake.run(self._may_return.set)
        except ShmTensorError as error:
            failure = type(error)(f"{self._options.describe()}: {error.cause}", error.remedy)
            vars(failure).update(vars(error) | vars(failure))
            self.result.set_exception(failure)
        except (ValueError, OSError) as error:
            kind = ValueError if isinstance(error, ValueError) else ShmTensorError
            self.result.set_exception(kind(f"{self._options.describe()}: {error}"))
        except BaseException as error:
            self.result.set_exception(error)
        else:
            _log_connection(self._options, connection)
            with self._lock:
                for work in self._queue:
                    work.start(connection.endpoint)
                self._queue.clear()
                self.result.set_result(connection)
            if self._is_closed:
                self.close(0)
        finally:
            self._cancel = lambda: None  # Lets go of the store.
            self._may_return.set()

    @property
    def is_open(self) -> bool:
        failed = self.result.done() and not self._succeeded()
        return os.getpid() == self._pid and not self._is_closed and not failed

    def wait_unless_peer_is_busy(self) -> None:
        if self._options.in_background:
            return
        if not self._may_return.wait(self._options.timeout + _GRACE_SECONDS) or self.result.done():
            self.wait_for_handshake()

    def wait_for_handshake(self) -> None:
        """Raises its error. It has a deadline of its own, unless the store has hung."""
        self._thread.join(max(self._deadline + _GRACE_SECONDS - time.monotonic(), 0.1))
        if not self.result.done():
            raise self._timeout(self._options.timeout, "the store does not answer")
        self.result.result()

    def connection(self, timeout: float | timedelta | None = None) -> Connection:
        if self.result.done():
            return self.result.result()
        self._check_usable()
        seconds = _C.to_seconds(timeout, self._options.timeout)
        if not concurrent.futures.wait([self.result], seconds).done:
            raise self._timeout(seconds, "it has not called connect yet")
        return self.result.result()

    def endpoint_within(self, timeout: float | timedelta | None) -> tuple[_C.Endpoint, float]:
        """The endpoint, and how much of the timeout is left."""
        seconds = _C.to_seconds(timeout, self._options.timeout)
        began = time.monotonic()
        endpoint = self.connection(seconds).endpoint
        return endpoint, max(seconds - (time.monotonic() - began), 0.0)

    def send(self, t: torch.Tensor, tag: int, /) -> None:
        self.connection().endpoint.send(t, tag)

    def recv(
        self, tag: int, out: torch.Tensor | None, timeout: float | timedelta | None, /
    ) -> torch.Tensor:
        endpoint, seconds = self.endpoint_within(timeout)
        return endpoint.recv(tag, out, seconds)

    def isend(self, t: torch.Tensor, tag: int, /) -> Work[None]:
        _C.check_tensor(t)
        tag, alias = _C.to_tag(tag), t.detach()
        self._has_queued_sends |= not self.result.done()
        return self._start_or_queue(lambda endpoint: endpoint.isend(alias, tag), t)

    def irecv(self, tag: int, out: torch.Tensor | None, /) -> Work[torch.Tensor]:
        if out is not None:
            _C.check_destination(out)
        tag = _C.to_tag(tag)
        return self._start_or_queue(lambda endpoint: endpoint.irecv(tag, out), out)

    def try_recv(self, tag: int, /) -> torch.Tensor | None:
        if self.result.done():
            return self.connection().endpoint.try_recv(tag)
        self._check_usable()
        _C.to_tag(tag)
        return None

    def empty(self, shape: Sequence[int], like: torch.Tensor, /) -> torch.Tensor:
        return self.connection().endpoint.empty(shape, like)

    def stats(self) -> dict[str, float]:
        if self._succeeded():
            return self.connection().endpoint.stats()
        return {**dict.fromkeys(_COUNTS, 0), "pool_misses": 0, "wait_seconds": 0.0}

    def close(self, seconds: float, /) -> None:
        if os.getpid() != self._pid:
            return
        try:
            if not self._is_closed:
                # The peer still counts on this end, and queued sends are to be flushed.
                concurrent.futures.wait([self.result], seconds)
        finally:
            was_closed, self._is_closed = self._is_closed, True
            self._cancel()
        if self._succeeded():
            connection = self.result.result()
            try:
                connection.endpoint.close(seconds)
            except BaseException:
                connection.finish(0)
                raise
            connection.finish(seconds)
            return
        if self._thread is not threading.current_thread():
            self._thread.join(0.1)
        if not was_closed and self._has_queued_sends:
            raise self._timeout(seconds, "it never connected, and tensors are unsent")

    def _start_or_queue(self, start: _Start[_T], t: torch.Tensor | None) -> Work[_T]:
        self._check_usable()
        with self._lock:
            if self.result.done():
                return start(self.connection().endpoint)
            work = _QueuedWork(self, start, t)
            self._queue.append(work)
            return work

    def _succeeded(self) -> bool:
        return self.result.done() and self.result.exception() is None

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise ShmTensorError("a channel cannot be used in a forked child")
        if self._is_closed:
            raise ShmTensorError("the channel is closed. Connect again")

    def _timeout(self, seconds: float, why: str) -> Timeout:
        return Timeout(f"{self._options.describe()}: timed out after {seconds:g} s: {why}")


class _QueuedWork(Generic[_T]):
    def __init__(self, owner: Connecting, start: _Start[_T], t: torch.Tensor | None) -> None:
        self._stream = None
        if t is not None and t.is_cuda:
            # Behind what is queued now, and not behind what the caller queues while we connect.
            self._stream = torch.cuda.Stream(t.device)
            self._stream.wait_stream(torch.cuda.current_stream(t.device))
        self._owner = owner
        self._starters = [start]  # Emptied, so as not to keep the tensor.
        self._started: concurrent.futures.Future[Work[_T]] = concurrent.futures.Future()

    def start(self, endpoint: _C.Endpoint) -> None:
        try:
            if self._stream is not None:
                # Not restored: going back to this thread's GPU 0 would open a context there.
                torch.cuda.set_stream(self._stream)
            self._started.set_result(self._starters.pop()(endpoint))
        except Exception as error:
            self._started.set_exception(error)

    def wait(self, timeout: float | timedelta | None = None) -> _T:
        _, seconds = self._owner.endpoint_within(timeout)
        return self._started.result().wait(seconds)

    def is_completed(self) -> bool:
        if not self._owner.result.done():
            return False
        failed = not self._started.done() or self._started.exception() is not None
        return failed or self._started.result().is_completed()
