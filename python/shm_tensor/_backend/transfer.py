"""One send or receive of the backend, behind the native Work."""

from collections.abc import Callable
from typing import Any

from .._native.work import WithdrawableWork
from ..errors import Timeout


class Transfer:
    """An operation that is withdrawn when a wait fails, and posted again by the next wait.

    dist.recv() and dist.send() lose their Work with the exception. Left pending, the receive would
    swallow the next message, and a retried send would arrive twice.
    """

    __slots__ = ("_post", "_seconds", "_source", "_work")

    def __init__(
        self, post: Callable[[], WithdrawableWork[Any]], seconds: float, source: int | None
    ) -> None:
        """Posts the operation. `source` is None for a send."""
        self._post = post
        self._seconds = seconds
        self._source = source
        self._work: WithdrawableWork[Any] | None = post()

    def wait(self, seconds: float | None) -> None:
        work = self._work or self._post_again()
        try:
            work.wait(self._seconds if seconds is None else seconds)
        except BaseException as error:
            if seconds is not None and self._source is None:
                raise  # This caller passed a timeout, so it holds the Work and may let it finish.
            if work._withdraw():
                self._work = None
            elif isinstance(error, Timeout) and work._is_committed():
                return  # It completed just after the deadline.
            raise

    def is_completed(self) -> bool:
        return (self._work or self._post_again()).is_completed()

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("a send has no source rank")
        return self._source

    def _post_again(self) -> WithdrawableWork[Any]:
        self._work = self._post()
        return self._work
