"""Environment variables and search paths."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


def prepend(entry: str | Path, path: str | None) -> str:
    """Return a search path, such as PATH, with `entry` at its front."""
    return os.pathsep.join(filter(None, (str(entry), path)))


@contextlib.contextmanager
def patched_environ(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables in this process, and restore the whole environment on exit.

    Planning and building both read `os.environ`.
    """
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
