"""Messages to the user, and the output of the tools that we run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

from .redact import redact

PREFIX = "torch-ext-build: "


class Sink:
    """A destination for messages and tool output. This base class prints both to stderr."""

    def message(self, text: str, *, important: bool) -> None:
        print(f"{PREFIX}{text}", file=sys.stderr, flush=True)

    def output(self, lines: Sequence[str]) -> None:
        print("".join(f"{line}\n" for line in lines), end="", file=sys.stderr, flush=True)


class NullSink(Sink):
    """A sink that discards everything."""

    def message(self, text: str, *, important: bool) -> None:
        pass

    def output(self, lines: Sequence[str]) -> None:
        pass


_sinks = [Sink()]


def log(text: str, *, important: bool = False) -> None:
    """Write a message. An important one is shown even where the others go only to a log."""
    _sinks[-1].message(redact(text), important=important)


def warn(text: str) -> None:
    log(f"warning: {text}", important=True)


def log_output(lines: Sequence[str]) -> None:
    """Write lines of a tool's output, with credentials hidden."""
    _sinks[-1].output(list(map(redact, lines)))


@contextlib.contextmanager
def logging_to(sink: Sink) -> Iterator[None]:
    """Send messages and output to `sink` within the block."""
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.pop()


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
