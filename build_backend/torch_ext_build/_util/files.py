"""File helpers: temporary folders, atomic folder creation, locks and optional text files."""

from __future__ import annotations

import codecs
import contextlib
import errno
import fcntl
import functools
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import BuildError
from .log import log

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL = 4 << 20


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder, by default in TMPDIR. If its disk fills up, the error says so."""
    prefix = f"{'.' if parent else ''}torch-ext-build-{_namespace_id()}-"
    with contextlib.ExitStack() as stack, _report_full_disk(parent):
        _remove_orphans(parent or Path(tempfile.gettempdir()), prefix)
        own = f"{prefix}{os.getpid()}-"
        made = tempfile.TemporaryDirectory(prefix=own, dir=parent, ignore_cleanup_errors=True)
        yield Path(os.path.realpath(stack.enter_context(made)))


@functools.cache
def _namespace_id() -> str:
    """Return an ID for this boot and PID namespace, within which process IDs can be compared."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii")
        return f"{zlib.crc32((boot + os.readlink('/proc/self/ns/pid')).encode()):08x}"
    except OSError:
        return os.urandom(4).hex()


def _remove_orphans(parent: Path, prefix: str) -> None:
    """Remove the temporary folders of builds that were killed."""
    for folder in parent.glob(f"{prefix}*"):
        if not os.path.exists(f"/proc/{folder.name.removeprefix(prefix).partition('-')[0]}"):
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _report_full_disk(parent: Path | None) -> Iterator[None]:
    """Turn a write error into a BuildError that names the disk, if that disk is full."""
    try:
        yield
    except OSError as error:
        folder = parent or Path(tempfile.gettempdir())
        if error.errno in DISK_FULL and shutil.disk_usage(folder).free < _NEARLY_FULL:
            cure = "use another folder" if parent else "set TMPDIR to a folder on another"
            raise BuildError(f"the disk of {folder} is full. Free some space, or {cure}.") from None
        raise


def make_folder_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Create `folder` atomically with `fill`, unless it exists, and return it."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent) as scratch:
            (scratch / "new").mkdir()
            fill(scratch / "new")
            try:
                (scratch / "new").rename(folder)
            except OSError:
                if not folder.is_dir():  # else another process was quicker
                    raise
    return folder


def make_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot make the folder {folder}: {error.strerror}.") from None


def write_script(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(text))
    path.chmod(0o755)


@contextlib.contextmanager
def locked(folder: Path, seconds: float) -> Iterator[tuple[int, ...]]:
    """Lock a folder, waiting up to `seconds`, and yield the lock's file descriptors.

    A child that inherits them keeps the lock held. The tuple is empty if the folder is read-only or
    its file system has no locks.
    """
    # The lock file goes in .git, or a project that takes its version from git would look dirty.
    home = folder / ".git" if (folder / ".git").is_dir() else folder
    path, deadline = home / ".torch-ext-build.lock", time.monotonic() + seconds
    is_announced = False
    while (descriptor := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise BuildError(f"another build has held {path} for {seconds:g} s. Stop that build.")
        if not is_announced:
            log(f"waiting for another build in {folder}", important=True)
            is_announced = True
        time.sleep(0.1)
    try:
        yield descriptor
    finally:
        for number in descriptor:
            path.unlink(missing_ok=True)
            os.close(number)


def _try_lock(path: Path) -> tuple[int, ...] | None:
    """Return `(descriptor,)` if the lock was taken, None if it is busy, or `()` if unsupported."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return ()
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder removes the file, and a lock on a removed file excludes nobody.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return (descriptor,)
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:  # a file system without locks
        os.close(descriptor)
        path.unlink(missing_ok=True)
        return ()
    os.close(descriptor)
    return None


def read_text(path: Path) -> str:
    """Return a regular file's text, or "" if it cannot be read.

    A pipe counts as unreadable, because reading it could block.
    """
    try:
        return decode(path.read_bytes()) if os.path.isfile(path) else ""
    except OSError:
        return ""


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 if there is a byte order mark. Bad bytes are replaced."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # from PowerShell's >
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")
