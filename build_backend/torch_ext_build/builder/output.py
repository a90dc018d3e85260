"""Reads a build's output: shows it without tracebacks, and collects its errors."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from .._util.log import log_output
from ..launcher.reasons import SECONDARY_ERROR, TOOL_ERROR, reason_in
from ..spec.project_files import setup_py_line

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_FRAME = re.compile(r'  File "(.+)", line (\d+)')
_BETWEEN_TRACEBACKS = ("During handling of the above", "The above exception was")
# setuptools' ways to end.
_EXIT_MESSAGE = re.compile(r"error: (.+)|(error in .*setup command: .*)")
_FAILED_COMMAND = re.compile(r"CalledProcessError: Command '\(?\[?'?([^', ]+)")
_LONGEST_ERROR = 8  # lines after the first
_LAST_LINES = 10  # among which an unknown tool's reason is looked for


@dataclass
class _Exception:
    """An exception's or an exit's message, which may go on for several lines."""

    first_line: str
    place: str = ""
    more_lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        shown = self.more_lines[:_LONGEST_ERROR]
        cut = " ..." if shown != self.more_lines else ""
        return "\n    ".join([self.first_line, *shown]) + cut + self.place


class BuildOutput:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._traceback: list[str] | None = None
        self._cmake_error: list[str] = []  # the lines of the one that is being read
        self._tool_errors: list[str] = []
        self._failed_job: list[str] | None = None  # the output of the first job that ninja saw fail
        self._is_in_failed_job = False
        self._exception: _Exception | None = None  # the last one
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    def follow(self, lines: list[str]) -> None:
        log_output([text for line in lines for text in self._read(line)])

    @property
    def first_error(self) -> str:
        """The error that caused the failure.

        It need not be the first one printed, because a tool's probes may fail harmlessly.
        """
        exception = self._exception
        if exception and not SECONDARY_ERROR.search(exception.first_line):
            return str(exception)
        # ninja prints the failed command, and then its output.
        of_job = reason_in((self._failed_job or [])[1:])
        reasons = (of_job, *self._tool_errors, reason_in([*self._last_lines]), exception)
        return str(next(filter(None, reasons), "no output"))

    @property
    def failed_command(self) -> str:
        """Which program has failed where, if the project's own Python code has started it."""
        exception = self._exception or _Exception("")
        found = exception.place and _FAILED_COMMAND.search(exception.first_line)
        return f"{Path(found[1]).name} failed {exception.place.strip()}" if found else ""

    def _read(self, line: str) -> list[str]:
        """Take note of one line, and return what to show for it."""
        plain = _COLOUR.sub("", line).rstrip()
        if self._traceback is not None and plain.startswith(" "):
            self._traceback.append(plain)
            return []
        if self._traceback is not None:
            place = self._project_frame(self._traceback)
            self._exception, self._traceback = _Exception(plain, place), None
            return [plain + ("" if SECONDARY_ERROR.search(plain) else place)]
        if plain == "Traceback (most recent call last):":
            self._traceback = []
            return []
        self._collect(plain)
        return [] if plain.startswith(_BETWEEN_TRACEBACKS) else [line]

    def _collect(self, line: str) -> None:
        """Collect a line that is part of an error from a compiler, CMake, ninja or setuptools."""
        if line and not line.startswith(_BETWEEN_TRACEBACKS):
            self._last_lines.append(line)
        if self._cmake_error and line[:1] in ("", " "):
            # A failed test of a compiler has that tool's own error far down.
            self._cmake_error.append(text := " ".join(line.split()))
            if len(self._cmake_error) <= _LONGEST_ERROR + 1:
                self._tool_errors[-1] += f" {text}".rstrip()
            elif TOOL_ERROR.match(text) and not SECONDARY_ERROR.search(text):
                self._tool_errors[-1] += f" {text}"
                self._cmake_error = []
            return
        self._cmake_error = [line] if line.startswith("CMake Error") else []
        self._is_in_failed_job &= not re.match(r"ninja: |\[\d+/\d+\] ", line)
        if line.startswith("FAILED: ") and self._failed_job is None:
            self._failed_job, self._is_in_failed_job = [], True
        elif self._failed_job is not None and self._is_in_failed_job:
            self._failed_job.append(line)
        elif ending := _EXIT_MESSAGE.match(line):
            self._exception = _Exception(ending[1] or ending[2])
        else:
            if self._exception and line:
                self._exception.more_lines.append(line)
            if TOOL_ERROR.match(line) and not SECONDARY_ERROR.search(line):
                before = (each for each in self._last_lines if not TOOL_ERROR.match(each))
                self._tool_errors.append(line if self._cmake_error else reason_in([*before, line]))

    def _project_frame(self, traceback: list[str]) -> str:
        """Return a traceback's last frame in the project's own code, as text to append."""
        for index, line in reversed(list(enumerate(traceback))):
            if not (frame := _FRAME.match(line)):
                continue
            # setuptools runs the text of setup.py.
            if frame[1] == "<string>" and (code := setup_py_line(self._root, int(frame[2]))):
                return f"\n  at setup.py, line {frame[2]}: {code}"
            path = self._root / frame[1]
            if path.is_file() and path.is_relative_to(self._root) and "-packages/" not in frame[1]:
                code = "".join(traceback[index + 1 : index + 2]).strip()
                return f"\n  at {path.relative_to(self._root)}, line {frame[2]}: {code}"
        return ""
