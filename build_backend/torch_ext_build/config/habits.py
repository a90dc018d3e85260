"""Habits that a project's files give away before it is built."""

from __future__ import annotations

import os
import re
from pathlib import Path


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def force_build_variable(root: Path) -> str | None:
    """Return the variable that stops setup.py from downloading a wheel by a guessed name."""
    found = re.search(r"""["'](\w+_FORCE_BUILD)["']""", _text(root / "setup.py"))
    return found[1] if found else None


def imports_pkg_resources(root: Path) -> bool:
    return bool(re.search(r"(?m)^\s*(from|import) +pkg_resources\b", _text(root / "setup.py")))


def has_cuda_sources(root: Path) -> bool:
    for folder, children, files in os.walk(root):
        if any(name.endswith(".cu") for name in files):
            return True
        is_venv = "pyvenv.cfg" in files and folder != str(root)
        children[:] = [] if is_venv else [n for n in children if n not in (".git", "build")]
    return False


def empty_submodules(root: Path) -> list[str]:
    """Return the git submodules that have not been fetched."""
    paths = re.findall(r'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$', _text(root / ".gitmodules"))
    return [path for path in paths if not any((root / path).glob("[!.]*"))]


def setup_py_line(root: Path, number: int) -> str:
    return "".join(_text(root / "setup.py").split("\n")[number - 1 : number]).strip()
