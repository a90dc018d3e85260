"""The journal: a folder through which a build's processes report to the backend that started it.

It has a file for each kind of entry. Standard error will not do, as CMake and meson parse it when
they probe a compiler.
"""

from __future__ import annotations

import os

from . import JOURNAL_VARIABLE
from .files import read_text


def record(kind: str, *texts: str) -> None:
    """Append entries. Does nothing in a rebuild that runs without the backend."""
    if folder := os.environ.get(JOURNAL_VARIABLE):
        with open(f"{folder}/{kind}", "ab", buffering=0) as file:
            file.write(os.fsencode("".join(text.replace("\n", " ") + "\n" for text in texts)))


def read(kind: str, folder: str | os.PathLike[str] | None = None) -> list[str]:
    """Return the distinct entries of one kind, the oldest first. By default, of this build."""
    folder = folder or os.environ.get(JOURNAL_VARIABLE)
    return list(dict.fromkeys(read_text(f"{folder}/{kind}").split("\n")[:-1])) if folder else []
