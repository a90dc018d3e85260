"""The deadline of a schedule that polls."""

import time
from collections.abc import Callable

from .._native.dumps import dump_for
from ..errors import Timeout


class StallWatch:
    """Raises once a stage has polled for `seconds`, with no tensor coming or going."""

    def __init__(self, seconds: float, describe: Callable[[], str]) -> None:
        self._seconds, self._describe = seconds, describe
        self._since: float | None = None

    def note_progress(self) -> None:
        self._since = None

    def note_wait(self, what: str) -> None:
        if self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since > self._seconds:
            self._since = None
            error = Timeout(
                f"timed out after {self._seconds:g} s with no tensor coming or going, polling for "
                f"{what}{self._describe()}",
                "Look for the neighbour that has stalled, or raise SHM_TENSOR_TIMEOUT",
            )
            dump_for(error)
            raise error
