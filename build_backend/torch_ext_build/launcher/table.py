"""A small table in a file, which the jobs of a build read and change under a lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

_LOCK_SECONDS = 5


@contextlib.contextmanager
def edited(path: str, heading: str) -> Iterator[list[list[str]]]:
    """Lock the table, yield its rows as a list to change, and write them back.

    `heading` names the format and the columns. A file with another heading counts as empty, and so
    does one that cannot be opened: these tables only speed a build up, and must not fail it. An
    empty table leaves no file.
    """
    try:
        descriptor = _open_locked(path)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield []
        return
    try:
        before = os.fsdecode(os.read(descriptor, os.fstat(descriptor).st_size))
        first, *lines = before.split("\n")
        cells = (line.split("\t") for line in lines[:-1] if first == heading)
        rows = [row for row in cells if len(row) == heading.count("\t")]
        yield rows
        after = "".join(f"{line}\n" for line in [heading, *map("\t".join, rows)])
        with contextlib.suppress(OSError):
            if not rows:
                os.unlink(path)
            elif after != before:
                os.ftruncate(descriptor, os.pwrite(descriptor, os.fsencode(after), 0))
    finally:
        os.close(descriptor)


def _open_locked(path: str) -> int | None:
    """Return a locked descriptor, or None after a timeout or if another user owns the file."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(descriptor)
                if status.st_uid != os.geteuid():
                    return None
                if status.st_nlink:  # 0 if the last holder has removed the file
                    return os.dup(descriptor)
        finally:
            os.close(descriptor)
        time.sleep(0.002)
    return None
