"""File helpers: temporary folders, atomic creation, digests and optional text files."""

from __future__ import annotations

import codecs
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .errors import BuildError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL = 4 << 20
_SEAL = "sizes"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, *, hidden: bool = True) -> Iterator[Path]:
    """Yield a temporary folder, by default in TMPDIR. If its disk fills up, the error says so."""
    prefix = f"{'.' if parent and hidden else ''}torch-ext-build-{_namespace_id()}-"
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


def seal(folder: Path) -> None:
    """Note the sizes of a finished folder's files."""
    (folder / _SEAL).write_text(_sizes(folder), encoding="ascii")


def is_sealed(folder: Path) -> bool:
    """Whether a folder was finished and still has its files, which a purge may have thinned out."""
    return read_text(folder / _SEAL) == _sizes(folder)


def _sizes(folder: Path) -> str:
    files = ((top, name) for top, _, names in os.walk(folder) for name in names)
    kept = (f"{top}/{name}" for top, name in files if name != _SEAL and "__pycache__" not in top)
    return digest_of(sorted(os.lstat(path).st_size for path in kept))


def make_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot make the folder {folder}: {error.strerror}.") from None


def restore_files(folder: Path, files: Mapping[str, bytes | str]) -> None:
    """Make these files in a folder of the cache, and mend any that is gone or damaged.

    Text stands for a symbolic link to that path. A script is made executable.
    """
    for name, wanted in files.items():
        path, new = folder / name, folder / f"{name}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):
            if (os.readlink(path) if isinstance(wanted, str) else path.read_bytes()) == wanted:
                continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(wanted, str):
            new.symlink_to(wanted)
        else:
            new.write_bytes(wanted)
            new.chmod(0o755 if wanted.startswith(b"#!") else 0o644)
        new.replace(path)
    mark_used(folder)


def mark_used(path: Path) -> None:
    """Keep a part of the cache from being pruned for now."""
    with contextlib.suppress(OSError):
        os.utime(path)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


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
