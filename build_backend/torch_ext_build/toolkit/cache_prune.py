"""Measures and prunes the cache."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

_DAY = 24 * 3600
# Removed by time of last use. Toolkits and views stay, because editable installs need them.
_ENTRIES = ("wheels/*/[!.]*", "metadata/*/[!.]*", "folders/*", "logs/*", "costs/*", "headers/*")
# A running build may be using these, so they are kept for at least a day, its time limit.
_IN_USE = ("*/*/.torch-ext-build-*", "launchers/*")


def size_of(path: Path) -> int:
    """Return the bytes under a path. Files that vanish meanwhile are skipped."""
    total = 0
    for file in [path, *_files(path)]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def prune(cache: Path, days: float) -> tuple[int, int]:
    """Remove the entries unused for `days`, and return their number and their bytes."""
    unused = [path for pattern in _ENTRIES for path in cache.glob(pattern) if _is_older(path, days)]
    for path in (path for pattern in _IN_USE for path in cache.glob(pattern)):
        if _is_older(path, max(days, 1)) and not _outlives_its_build(path):
            unused.append(path)
    count = size = 0
    for path in unused:
        before = size_of(path)
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
        if not path.exists():
            count, size = count + 1, size + before
    for slot in [*cache.glob("wheels/*"), *cache.glob("metadata/*")]:
        with contextlib.suppress(OSError):  # unless it holds an entry or a lock
            slot.rmdir()
    return count, size


def _files(root: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, _, names in os.walk(root) for name in names)


def _is_older(path: Path, days: float) -> bool:
    try:
        return path.lstat().st_mtime <= time.time() - days * _DAY
    except OSError:
        return False


def _outlives_its_build(launcher: Path) -> bool:
    """Whether an editable install or a command under `run` may still compile through it."""
    rules = launcher / "main.py"
    return rules.is_file() and b"'editable': True" in rules.read_bytes()
