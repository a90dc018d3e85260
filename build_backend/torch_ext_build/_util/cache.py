"""Locates this user's part of the cache, and a folder from which programs can be run."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hmac
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

from .errors import BuildError
from .log import warn

CACHE_FORMAT = 2
_LEAST_ROOM = 4 << 20


def user_cache_dir() -> Path:
    """Return XDG_CACHE_HOME, or ~/.cache if that is unset or relative."""
    named = os.environ.get("XDG_CACHE_HOME", "")
    return Path(named if os.path.isabs(named) else os.path.expanduser("~/.cache"))


def own_folder(root: Path, user: int | None = None) -> Path:
    """Return a user's folder in the cache. Each has one, as a writer can put code into wheels.

    Each CPU has one too, as a cluster's x86 and Arm nodes may share a home.
    """
    return root / f"v{CACHE_FORMAT}-{os.geteuid() if user is None else user}-{platform.machine()}"


@functools.cache
def cache_folder(root: Path) -> Path:
    """Return this user's folder in the cache, or a temporary one if others could write to it."""
    folder = own_folder(root)
    with contextlib.suppress(OSError):
        folder.mkdir(0o700 if os.geteuid() else 0o755, parents=True, exist_ok=True)
    if not os.path.isdir(folder):
        return _temporary_folder(root)
    if not is_private(folder):
        warn(f"the cache in {folder} is not used, as another user owns it or can write to it")
        return _temporary_folder(root)
    return folder.resolve()


def is_private(folder: Path) -> bool:
    """Whether nobody but this user and root can write to a folder."""
    status, owners = folder.stat(), [0, os.geteuid()]
    if status.st_uid not in owners:  # a network file system may give our files another owner
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            owners.append(os.fstat(file.fileno()).st_uid)
    return status.st_uid in owners and not status.st_mode & 0o022


@functools.cache
def program_folder(root: Path) -> Path:
    """Return the cache's folder if it can hold programs, or else a temporary one."""
    folder = cache_folder(root)
    return folder if _can_hold_programs(folder) else _temporary_folder(root)


def require_persistent_cache(root: Path, what: str) -> Path:
    """Return the folder for programs that outlive this process, or raise if there is none."""
    if program_folder(root) != own_folder(root).resolve():
        raise BuildError(
            f"{what} cannot be kept in {root}. Name a folder that is writable, has room, may hold "
            "programs and has no spaces in its path: -C torch.cache-dir=FOLDER"
        )
    return program_folder(root)


def keyed_digest(cache: Path, *parts: object) -> str:
    """Return a digest from which nobody who lacks this user's key can guess a secret."""
    return hmac.new(_key(cache), ascii(parts).encode(), "sha256").hexdigest()[:32]


@functools.cache
def _key(cache: Path) -> bytes:
    key, path = os.urandom(32), cache / "key"
    with contextlib.suppress(OSError):  # without a stored key, nothing is reused
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(key if file.tell() < len(key) else b"")
        key = path.read_bytes()[: len(key)]
    return key


def _can_hold_programs(folder: Path) -> bool:
    """Whether a folder has room, may hold programs, and is safe to leave unquoted.

    setuptools, torch and nvcc do not quote the paths of compilers.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, _LEAST_ROOM)
    except OSError:
        return False
    is_plain = re.fullmatch(r"[-+@./\w]+", str(folder.resolve()), re.ASCII)
    return bool(is_plain) and not os.statvfs(folder).f_flag & os.ST_NOEXEC


@functools.cache
def _temporary_folder(root: Path) -> Path:
    for parent in filter(
        _can_hold_programs, map(Path, (tempfile.gettempdir(), "/tmp", "/var/tmp"))
    ):
        folder = Path(tempfile.mkdtemp(prefix="torch-ext-build-", dir=parent)).resolve()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder
    raise BuildError(
        f"programs cannot be written to {root} and run from there, nor from /tmp. "
        "Name a folder that allows both, with no spaces, in -C torch.cache-dir=FOLDER."
    )
