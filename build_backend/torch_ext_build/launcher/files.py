"""Reads and writes the launcher's small text files."""

from __future__ import annotations

import os


def read_text(path: str) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def write_atomically(path: str, text: str, mode: int | None = None) -> None:
    """Write a file so that other jobs see all of it or none."""
    with open(partial := f"{path}.{os.getpid()}", "wb") as file:
        file.write(os.fsencode(text))
    if mode is not None:
        os.chmod(partial, mode)
    os.replace(partial, path)
