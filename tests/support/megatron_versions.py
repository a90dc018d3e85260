"""Releases of megatron-core, each in a cached folder of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

# The newest release that imports as it is on every Python, and beside a torch without triton.
NEWEST = "0.16.1"
# It has megatron.training too. A script that uses it imports support.megatron_needs first.
LATEST = "0.21.0"


def megatron_path(version: str) -> Path:
    """The folder to put on PYTHONPATH for that megatron-core."""
    options = []
    if version == LATEST and sys.version_info < (3, 12):
        options = ["--python-version=3.12", "--only-binary=:all:", "--ignore-requires-python"]
    return installed(f"megatron-core=={version}", *options)


def installed(requirement: str, *pip_options: str) -> Path:
    """A folder with just that package, installed on first use."""
    # The wheels hold compiled modules, so each Python gets its own copy.
    name = f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}"

    def install(target: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        pip += [*pip_options, "--no-deps", "--target", str(target), requirement]
        subprocess.run(pip, check=True, timeout=500)

    return made_once(cache_folder() / "packages" / name, install)


def made_once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Returns the folder, after calling `make` on a path in a scratch folder if it is missing."""
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place only when whole, so an interrupted one is never taken for a good one.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        result = Path(scratch, folder.name)
        make(result)
        try:
            result.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another test run got there first.
                raise
    return folder


def cache_folder() -> Path:
    if chosen := os.environ.get("SHM_TENSOR_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "shm-tensor"
