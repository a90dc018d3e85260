"""The launcher's file helpers."""

from __future__ import annotations

import os

_scratch: list[str] = []


def read_text(path: str) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def write_atomically(path: str, data: str | bytes, mode: int | None = None) -> None:
    """Write a file so that other jobs see all of it or none."""
    with open(partial := f"{path}.{os.urandom(4).hex()}", "wb") as file:
        file.write(os.fsencode(data))
    if mode is not None:
        os.chmod(partial, mode)
    os.replace(partial, path)


def copy(source: str, target: str) -> None:
    with open(source, "rb") as file:
        write_atomically(target, file.read())


def which(name: str, path: str) -> str:
    """Return the program of this name on a search path, or else the name."""
    folders = [] if "/" in name else path.split(":")
    paths = (os.path.join(folder, name) for folder in folders)
    return next((p for p in paths if os.access(p, os.X_OK) and os.path.isfile(p)), name)


def scratch() -> str:
    """Return this command's temporary folder, which is made on first use."""
    if not _scratch:
        parent = os.environ.get("TMPDIR", "")
        parent = os.path.abspath(parent) if os.access(parent, os.W_OK) else "/tmp"
        os.mkdir(folder := f"{parent}/torch-ext-build-job-{os.urandom(8).hex()}", 0o700)
        _scratch.append(folder)
    return _scratch[0]


def remove_scratch() -> None:
    for folder in _scratch:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)
