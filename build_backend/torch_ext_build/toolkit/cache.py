"""Locates the cache, and a folder from which launchers and toolkit views can be run."""

from __future__ import annotations

import atexit
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

from .._util.environ import user_cache_dir
from .._util.errors import BuildError
from ..spec.settings import Settings

CACHE_FORMAT = 1


def cache_folder(settings: Settings) -> Path:
    named = settings.cache_dir
    root = Path(named.value) if named else user_cache_dir() / "torch-ext-build"
    return root.absolute() / f"v{CACHE_FORMAT}"


def can_hold_programs(folder: Path) -> bool:
    """Create a folder, and return whether it is writable, executable and safe to leave unquoted.

    setuptools, torch and nvcc do not quote the paths of compilers.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        runs_programs = not os.statvfs(folder).f_flag & os.ST_NOEXEC
    except OSError:
        return False
    is_plain = re.fullmatch(r"[-+@./\w]+", str(folder.resolve()), re.ASCII)
    return bool(is_plain) and runs_programs and os.access(folder, os.W_OK)


def require_persistent_cache(settings: Settings, what: str) -> Path:
    """Return the cache for programs that outlive this process, or raise if it cannot hold them."""
    if not can_hold_programs(cache := cache_folder(settings)):
        raise BuildError(
            f"{what} cannot be kept in {cache}. Name a folder that is writable, may hold "
            "programs and has no spaces in its path: -C torch.cache-dir=FOLDER"
        )
    return cache.resolve()


@functools.cache
def program_folder(cache: Path) -> Path:
    """Return the cache if it can hold programs, or else a temporary folder.

    A read-only home folder must not stop a build.
    """
    if can_hold_programs(cache):
        return cache.resolve()
    for parent in filter(can_hold_programs, map(Path, (tempfile.gettempdir(), "/tmp", "/var/tmp"))):
        folder = Path(tempfile.mkdtemp(prefix="torch-ext-build-", dir=parent)).resolve()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder
    raise BuildError(
        f"programs cannot be written to {cache} and run from there, nor from /tmp. "
        "Name a folder that allows both, with no spaces, in -C torch.cache-dir=FOLDER."
    )
