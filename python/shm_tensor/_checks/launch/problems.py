"""What the launch check finds, and how it reaches the user."""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ...errors import ShmTensorError

# A failure cannot work. A warning may be intended. A hint is common in healthy launches, so it is
# shown only once the ranks fail to meet.
Level = Literal["failure", "warning", "hint"]

_shown: set["Problem"] = set()


@dataclass(frozen=True)
class Problem:
    level: Level
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


class Refusal(ShmTensorError, ValueError):
    """The launch cannot work. Like torch's error it is a ValueError, which scripts catch."""


def merge(problems: Iterable[Problem]) -> tuple[str, str]:
    """Returns one cause and one remedy for all these problems."""
    listed = list(problems)
    remedies = dict.fromkeys(problem.remedy for problem in listed)
    return "; ".join(problem.cause for problem in listed), ". ".join(remedies)


def warn_once(problem: Problem) -> None:
    if problem not in _shown:
        _shown.add(problem)
        report(f"warning: {problem}. SHM_TENSOR_LAUNCH_CHECK=off hides this")


def report(line: str) -> None:
    """Writes a line to stderr. It avoids `warnings`, whose filters could end the launch."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It may be closed, or None.
        sys.stderr.write(f"shm-tensor: {line}\n")
        sys.stderr.flush()


def error_like(
    original: Exception, kind: type[ShmTensorError], cause: str, remedy: str
) -> ShmTensorError:
    """Returns an error that is both a `kind` and of `original`'s type, so either handler works."""
    members = {"__module__": kind.__module__, "__reduce__": lambda _: (kind, (cause, remedy))}
    error: ShmTensorError = type(kind.__name__, (kind, type(original)), members)(cause, remedy)
    return error
