"""Shows how far each package is, and keeps its output in a log."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._util.cache import cache_folder
from .._util.log import PREFIX, Sink, format_seconds, logging_to
from .._util.redact import redact

if TYPE_CHECKING:
    import rich.progress

_NINJA = re.compile(r"\[(\d+)/(\d+)\] ")
_COMPILE = re.compile(r"\[ *\d+%\] Building |\S*(cc|\+\+|clang)\S* .* -c ")
_SECONDS_BETWEEN_LINES = 30


class Progress(Sink):
    """On a terminal, a line for each package that changes in place. Elsewhere, plain lines."""

    def __init__(self, cache_root: Path, verbosity: int, *, shows_plans: bool) -> None:
        self.logs = cache_folder(cache_root) / "logs"
        self.verbosity, self.shows_plans = verbosity, shows_plans
        self.rows = _live_rows() if verbosity == 0 and sys.stderr.isatty() else None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self.rows or contextlib.nullcontext(), logging_to(self):
            yield

    def message(self, text: str, *, important: bool) -> None:
        if self.verbosity >= 0:
            self.show(f"{PREFIX}{text}")

    def output(self, lines: Sequence[str]) -> None:
        if self.verbosity > 0:
            super().output(lines)

    def show(self, text: str) -> None:
        if self.rows:
            self.rows.console.out(text, highlight=False)
        else:
            print(text, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def task(self, name: str, doing: str, *, is_brief: bool = False) -> Iterator[Task]:
        """Show one step, and log its output.

        A brief step leaves no line on a terminal, and no log if it succeeds.
        """
        task = Task(self, redact(name), doing)
        try:
            with logging_to(task):
                yield task
        except BaseException as error:
            task.note(error)
            task.end("failed" if isinstance(error, Exception) else "stopped", is_brief=is_brief)
            raise
        task.end(task.outcome, is_brief=is_brief)
        if is_brief and task.log and not task.keeps_log:
            task.log.unlink(missing_ok=True)


class Task(Sink):
    """One step's log sink: it writes the log file, counts a build's steps, and shows progress."""

    def __init__(self, progress: Progress, name: str, doing: str) -> None:
        self._progress, self._name, self._doing = progress, name, doing
        self.outcome, self.keeps_log = "done", False
        self.log: Path | None = None
        self._start = self._last_line = time.monotonic()
        self._earlier = self._done = self._total = 0
        rows = progress.rows
        self._row = rows.add_task(name, state=doing, total=1) if rows else None
        if not rows:
            progress.message(f"{name}: {doing}", important=False)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def message(self, text: str, *, important: bool) -> None:
        self._write([f"{PREFIX}{text}"])
        if important or self._progress.shows_plans or self._progress.verbosity > 0:
            self._progress.message(text, important=important)

    def output(self, lines: Sequence[str]) -> None:
        self._write(lines)
        self._progress.output(lines)
        for line in lines:
            self._count(line)
        now, rows = time.monotonic(), self._progress.rows
        if rows and self._row is not None:
            rows.update(self._row, state=self._state())
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._print(self._state())

    def note(self, error: BaseException) -> None:
        if self.log and str(error):
            self._write([redact(f"{PREFIX}error: {error}")])

    def end(self, outcome: str, *, is_brief: bool) -> None:
        rows = self._progress.rows
        if rows and self._row is not None:
            rows.update(self._row, state=outcome, completed=1, visible=not is_brief)
        if not is_brief:
            has_log = self.log and outcome != "failed"  # a failure's is named with its error
            self._print(outcome, f". The log is {self.log}" if has_log else "")

    def _print(self, state: str, more: str = "") -> None:
        elapsed = format_seconds(self.seconds)
        self._progress.message(f"{self._name}: {state}, {elapsed}{more}", important=False)

    def _state(self) -> str:
        """Return the progress. There is no total, as ninja runs anew for each module."""
        done, left = self._earlier + self._done, self._total - self._done
        steps = f", {done} step{'s' * (done > 1)} done" * bool(done)
        return f"{self._doing}{steps}" + f", {left} or more to go" * bool(left)

    def _count(self, line: str) -> None:
        """Update the count of steps from a line of ninja, make or setuptools."""
        if found := _NINJA.match(line):
            if int(found[1]) <= self._done:  # another run of ninja, for the next module
                self._earlier += self._done
            self._done, self._total = int(found[1]), int(found[2])
        elif not self._total and _COMPILE.match(line):
            self._earlier += 1

    def _write(self, lines: Sequence[str]) -> None:
        with contextlib.suppress(OSError):  # a full disk has its own message
            if lines:
                self.log = self.log or _new_log(self._progress.logs, self._name)
                with self.log.open("ab") as file:
                    file.write(os.fsencode("".join(f"{line}\n" for line in lines)))


def _new_log(folder: Path, name: str) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-.")[-60:]
    prefix = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-"
    number, path = tempfile.mkstemp(".log", prefix, folder if os.access(folder, os.W_OK) else None)
    os.close(number)
    return Path(path)


def _live_rows() -> rich.progress.Progress | None:
    # Imported late: it is slow, and only a terminal needs it.
    from rich.console import Console
    from rich.progress import Progress as Rows
    from rich.progress import TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    texts = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[state]}")
    )
    rows = Rows(
        *texts, TimeElapsedColumn(), console=console, refresh_per_second=2, redirect_stdout=False
    )
    return rows if console.is_interactive else None
