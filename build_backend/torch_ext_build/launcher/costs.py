"""Records the memory and time that each source has taken to compile, and estimates new ones."""

from __future__ import annotations

import contextlib
import os

from . import table
from .command import is_inside
from .main import SOURCE_VARIABLE
from .memory import GIB

COSTS_VARIABLE = "_TORCH_EXT_BUILD_COSTS"  # the project's file in the cache
_HEADING = "costs 1\tname\tkind\tbytes for each thread\tseconds"
# Bytes and seconds for a file of a project that has not been built here.
_GUESSES = {
    "cuda": (3 * GIB, 100),
    "torch": (2 * GIB, 40),
    "header": (5 * GIB // 2, 100_000),  # first in the queue, as other files wait for it
    "other": (GIB // 2, 5),
}
_ENOUGH_SIBLINGS = 3
_MOST_ROWS = 5000


def name_of(path: str) -> str:
    """Return a file's path within its project, which is the same in every copy of the project."""
    path, root = os.path.abspath(path), os.environ.get(SOURCE_VARIABLE)
    name = os.path.relpath(path, root) if root and is_inside(path, root) else os.path.basename(path)
    return " ".join(name.split())


class Costs:
    def __init__(self) -> None:
        self._path = os.environ.get(COSTS_VARIABLE, "")
        with table.edited(self._path, _HEADING) as rows:
            self._known = {
                (name, kind): (int(peak), int(seconds))
                for name, kind, peak, seconds in rows
                if peak.isdecimal() and seconds.isdecimal()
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
        """Store what a compile has cost."""
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with table.edited(self._path, _HEADING) as rows:
            others = [row for row in rows[-_MOST_ROWS:] if row[:2] != [name, kind]]
            rows[:] = [*others, [name, kind, str(peak), str(round(seconds))]]
