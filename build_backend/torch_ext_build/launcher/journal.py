"""The journal: a file through which a build's processes report to the backend that started it.

They cannot use standard error, which CMake and meson parse when they probe a compiler.
"""

from __future__ import annotations

import contextlib
import os

JOURNAL_VARIABLE = "_TORCH_EXT_BUILD_JOURNAL"


def record(kind: str, text: str) -> None:
    """Append one entry. Does nothing in a rebuild that runs without the backend."""
    if path := os.environ.get(JOURNAL_VARIABLE):
        with open(path, "ab", buffering=0) as file:
            file.write(os.fsencode(f"{kind} {text}".replace("\n", " ") + "\n"))


def look_up(kind: str) -> str | None:
    """Return the first entry of this kind that any process of this build has recorded."""
    path = os.environ.get(JOURNAL_VARIABLE)
    return next(iter(read(path, kind)), None) if path else None


def build_lock(topic: str) -> contextlib.AbstractContextManager[object]:
    """Return a lock among this build's processes, so that a shared result is computed once."""
    from .._util.lock import locked

    path = os.environ.get(JOURNAL_VARIABLE)
    return locked(f"{path}-{topic}", quietly=True) if path else contextlib.nullcontext()


def read(path: str | os.PathLike[str], kind: str) -> list[str]:
    """Return the distinct entries of one kind, the oldest first."""
    with open(path, "rb") as file:
        entries = [entry.partition(" ") for entry in os.fsdecode(file.read()).split("\n")[:-1]]
    return list(dict.fromkeys(text for name, _, text in entries if name == kind))
