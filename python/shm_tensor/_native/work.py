"""What isend and irecv return."""

from datetime import timedelta
from typing import Protocol, TypeVar, runtime_checkable

_Result_co = TypeVar("_Result_co", covariant=True)


@runtime_checkable
class Work(Protocol[_Result_co]):
    """A transfer that goes on whether or not anybody waits for it."""

    def wait(self, timeout: float | timedelta | None = None) -> _Result_co:
        """Returns the received tensor, or None for a send. After a Timeout it is still pending."""

    def is_completed(self) -> bool:
        """Whether wait() would return, or raise, at once, and a CUDA `out` has been filled."""


class WithdrawableWork(Work[_Result_co], Protocol):
    def _withdraw(self) -> bool:
        """Cancels the operation. Returns False if it is too late or another waits behind it."""

    def _is_committed(self) -> bool:
        """Whether the message has been received, or has been sent and cannot be withdrawn."""
