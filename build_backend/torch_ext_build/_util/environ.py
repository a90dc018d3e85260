"""Environment variables and search paths."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


def prepend(entry: str | Path, path: str | None) -> str:
    return os.pathsep.join(filter(None, (str(entry), path)))


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Change this process's environment for a while. Planning and building both read it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def user_cache_dir() -> Path:
    """Return XDG_CACHE_HOME, or ~/.cache if that is unset or relative."""
    named = os.environ.get("XDG_CACHE_HOME", "")
    return Path(named if os.path.isabs(named) else os.path.expanduser("~/.cache"))
