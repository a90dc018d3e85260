"""A lock on a folder that the kernel releases when its holders die."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator

_TIMEOUT_SECONDS = 24 * 3600  # as for a build
_QUIET_SECONDS = 30


@contextlib.contextmanager
def locked(folder: str, *, quietly: bool = False) -> Iterator[int | None]:
    """Lock a folder, and yield the lock's descriptor, or None on a file system without locks.

    A child that inherits it keeps the lock only if this process is killed.
    """
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, ".torch-ext-build.lock"), "ab") as file:
        if not _acquire(file.fileno(), folder, quietly):
            yield None
            return
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _acquire(descriptor: int, folder: str, is_announced: bool) -> bool:
    """Wait for the lock. Return False if the file system has no locks."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _TIMEOUT_SECONDS:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(min(0.05 + waited / 20, 0.5))
        except OSError:
            return False
        if waited > _QUIET_SECONDS and not is_announced:
            print(f"torch-ext-build: waiting for another build in {folder}", file=sys.stderr)
            is_announced = True
    raise TimeoutError(f"another build has held {folder} for {waited:.0f} s. Stop that build.")
