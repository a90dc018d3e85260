"""Measures and prunes the cache."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .files import digest_of, restore_files

USUAL_DAYS = 30
_DAY = 24 * 3600
_ENTRIES = ("wheels/*/[!.]*", "variables/*", "logs/*", "costs/*", "headers/*", "tools/*")
# A running build may be using these, so they are kept for at least a day, its time limit.
_IN_USE = (
    "*/.torch-ext-build-*",
    "*/*/.torch-ext-build-*",
    "builds/*",
    "launchers/*",
    "compilers/*",
    "views/*",
    "toolkits/[!.]*",
    "targets/[!.]*",
    "wheelhouses/*",
)


def keep_while(cache: Path, user: Path, folders: list[Path]) -> None:
    """Keep folders of the cache from being pruned for as long as the path `user` exists."""
    text = "\0".join(map(str, [user, *folders]))
    restore_files(cache / "kept", {digest_of(text): os.fsencode(text)})


def size_of(path: Path) -> int:
    """Return the bytes under a path. Files that vanish meanwhile are skipped."""
    total = 0
    for file in [path, *_files(path)]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def prune_daily(cache: Path) -> None:
    """Prune what is long unused, unless that was done within a day."""
    with contextlib.suppress(OSError):
        if not (mark := cache / "pruned").exists() or _is_older(mark, 1):
            mark.touch()
            prune(cache, USUAL_DAYS)


def prune(cache: Path, days: float) -> tuple[int, int]:
    """Remove the entries unused for `days`, and return their number and their bytes."""
    # An earlier format's launchers and toolkits stay, as an editable install may need them.
    folders = [cache, cache.with_name("v1")]
    entries = (path for folder in folders for pattern in _ENTRIES for path in folder.glob(pattern))
    unused, kept = [path for path in entries if _is_older(path, days)], _kept(cache)
    for path in (path for pattern in _IN_USE for path in cache.glob(pattern)):
        if _is_older(path, max(days, 1)) and str(path) not in kept:
            unused.append(path)
    count = size = 0
    for path in unused:
        before = size_of(path)
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
        if not path.exists():
            count, size = count + 1, size + before
    for slot in cache.glob("wheels/*"):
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


def _kept(cache: Path) -> set[str]:
    kept = set()
    for path in cache.glob("kept/*"):
        with contextlib.suppress(OSError):
            user, *folders = os.fsdecode(path.read_bytes()).split("\0")
            if os.path.exists(user):
                kept.update(folders)
            else:
                path.unlink()
    return kept
