"""Records the memory and time that each source has taken to compile, and estimates new ones."""

from __future__ import annotations

import os

from . import COSTS_VARIABLE, SOURCE_VARIABLE
from .command import is_inside
from .files import read_text
from .memory import GIB

# Bytes and seconds for a file of a project that has not been built here.
_GUESSES = {
    "cuda": (3 * GIB, 100),
    "torch": (2 * GIB, 40),
    "header": (5 * GIB // 2, 60),
    "other": (GIB // 2, 5),
}
_ENOUGH_SIBLINGS = 3


def name_of(path: str) -> str:
    """Return a file's path within its project, which is the same in every copy of the project."""
    path, root = os.path.abspath(path), os.environ.get(SOURCE_VARIABLE)
    name = os.path.relpath(path, root) if root and is_inside(path, root) else os.path.basename(path)
    return " ".join(name.split())


class Costs:
    """A project's file of costs, with lines of name, kind, bytes for each thread and seconds."""

    def __init__(self) -> None:
        self._path = os.environ.get(COSTS_VARIABLE, "")
        rows = (line.split("\t") for line in read_text(self._path).split("\n")[:-1])
        self._known = {
            (row[0], row[1]): (int(row[2]), int(row[3]))
            for row in rows
            if len(row) == 4 and row[2].isdecimal() and row[3].isdecimal()
        }

    def measured(self, name: str, kind: str) -> tuple[int, int] | None:
        return self._known.get((name, kind))

    def expected(self, name: str, kind: str) -> tuple[int, int]:
        """Return the expected peak bytes per thread and seconds: as measured, or else estimated."""
        if cost := self.measured(name, kind):
            return cost
        siblings = [cost for (_, other), cost in self._known.items() if other == kind]
        peak, seconds = _GUESSES[kind]
        return max(siblings)[0] if len(siblings) >= _ENOUGH_SIBLINGS else peak, seconds

    def store(self, name: str, kind: str, peak: int, seconds: float) -> None:
        """Add a compile's cost, unless it is about the known one. A later line wins."""
        known = self.measured(name, kind)
        if known and abs(peak - known[0]) < peak / 20 and abs(seconds - known[1]) < seconds / 2 + 1:
            return
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "ab", buffering=0) as file:
                file.write(os.fsencode(f"{name}\t{kind}\t{peak}\t{round(seconds)}\n"))
        except OSError:
            pass  # costs only speed a build up
