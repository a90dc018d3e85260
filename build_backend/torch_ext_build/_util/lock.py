"""A lock that the kernel releases when its holders die. The launcher has a copy of this file."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator

LOCK_NAME = ".torch-ext-build.lock"
BUILD_SECONDS = 24 * 3600  # flash-attention takes hours on a small machine


@contextlib.contextmanager
def locked(
    folder: str | os.PathLike[str], announce: Callable[[str], object] | None = None
) -> Iterator[tuple[int, ...]]:
    """Lock a folder, and yield the lock's descriptors. `announce` is told of a wait.

    A child that inherits them keeps the lock if this process is killed. There are none if the
    folder is read-only or its file system has no locks.
    """
    # The lock file goes in .git, or a project that takes its version from git would look dirty.
    home = f"{folder}/.git" if os.path.isdir(f"{folder}/.git") else folder
    path, deadline = f"{home}/{LOCK_NAME}", time.monotonic() + BUILD_SECONDS
    while (descriptors := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"another build has held {path} for a day. Stop that build")
        if announce:
            announce(f"waiting for another build in {folder}")
            announce = None
        time.sleep(0.1)
    try:
        yield descriptors
    finally:
        for number in descriptors:
            with contextlib.suppress(OSError):
                os.unlink(path)
            os.close(number)


def _try_lock(path: str) -> tuple[int, ...] | None:
    """Return `(descriptor,)` if the lock was taken, None if it is busy, or `()` if unsupported."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return ()
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder removes the file, and a lock on a removed file excludes nobody.
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return (descriptor,)
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:  # a file system without locks
        os.close(descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return ()
    os.close(descriptor)
    return None
