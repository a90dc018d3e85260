"""Removes stale CMakeCache.txt files from a project's own build folders."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..spec.project_files import project_files

_LAUNCHER = re.compile(rb"=(/\S*/launchers/[0-9a-f]{12})/")


@contextlib.contextmanager
def fresh_cmake_caches(root: Path, launcher: Path, temporary: Sequence[Path]) -> Iterator[None]:
    """Remove caches of another plan before a build, and mentions of `temporary` folders after.

    Otherwise CMake would go on using the earlier torch, or look for ninja in a venv that is gone.
    """
    for path in _caches(root):
        if set(_LAUNCHER.findall(path.read_bytes())) - {os.fsencode(launcher)}:
            path.unlink()
    try:
        yield
    finally:
        for path in _caches(root):
            lines = path.read_bytes().splitlines(keepends=True)
            kept = [n for n in lines if not any(os.fsencode(folder) in n for folder in temporary)]
            if kept != lines:
                # A cache that names no launcher is the user's own, so its other lines are kept.
                if _LAUNCHER.search(b"".join(lines)):
                    path.unlink()
                else:
                    path.write_bytes(b"".join(kept))


def _caches(root: Path) -> list[Path]:
    return [path for path in project_files(root) if path.name == "CMakeCache.txt"]
