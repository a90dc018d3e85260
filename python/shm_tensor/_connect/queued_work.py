"""An isend or irecv that was posted before the handshake ended."""

from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Generic, Protocol, TypeVar

import torch

from .._native.cuda import refuse_capture
from .._native.extension import _C
from .._native.work import WithdrawableWork
from .early_operation import EarlyOperation

_T = TypeVar("_T")
Start = Callable[[_C.Endpoint], WithdrawableWork[_T]]


class Queue(Protocol):
    """What a QueuedWork needs of its PendingEnd."""

    def seconds_after_handshake(
        self, timeout: float | timedelta | None, operation: EarlyOperation
    ) -> float: ...
    def has_ended(self) -> bool: ...
    def remove_queued(self, work: "QueuedWork[_T]") -> bool: ...


class QueuedWork(Generic[_T]):
    """A Work that waits for the handshake, and then forwards to the native one."""

    def __init__(
        self, queue: Queue, start: Start[_T], out: torch.Tensor | None, operation: EarlyOperation
    ) -> None:
        self.operation = operation
        self._stream = None
        if out is not None and out.is_cuda:
            refuse_capture()
            # The receive follows the work queued so far, not what is queued during the handshake.
            self._stream = torch.cuda.Stream(out.device)
            self._stream.wait_stream(torch.cuda.current_stream(out.device))
        self._queue = queue
        self._start: Start[_T] | None = start
        self._started: Future[WithdrawableWork[_T]] = Future()

    def start(self, endpoint: _C.Endpoint) -> None:
        start, self._start = self._start, None  # Dropped, since it holds the tensor.
        assert start is not None
        try:
            if self._stream is not None:
                # Not restored: going back to this thread's GPU 0 would open a context there.
                torch.cuda.set_stream(self._stream)
            self._started.set_result(start(endpoint))
        except Exception as error:
            self._started.set_exception(error)
        self.operation.forget()

    def must_precede(self, later: "QueuedWork[Any]") -> bool:
        """Whether the two have one direction and tag. Receives from any source have no order."""
        ours, theirs = self.operation, later.operation
        is_alike = (ours.is_send, ours.tag) == (theirs.is_send, theirs.tag)
        return is_alike and not ours.any_source and not theirs.any_source

    def wait(self, timeout: float | timedelta | None = None) -> _T:
        seconds = self._queue.seconds_after_handshake(timeout, self.operation)
        return self._started.result().wait(seconds)

    def is_completed(self) -> bool:
        if not self._queue.has_ended():
            self.operation.note(_C.RecordState.POLLING)
            return False
        return not self._is_running() or self._started.result().is_completed()

    def _withdraw(self) -> bool:
        return self._queue.remove_queued(self) or (
            self._is_running() and self._started.result()._withdraw()
        )

    def _is_committed(self) -> bool:
        return self._is_running() and self._started.result()._is_committed()

    def _is_running(self) -> bool:
        return self._started.done() and self._started.exception() is None
