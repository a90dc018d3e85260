"""Reads a project's files for what its build will need or do, without running any of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .._util.files import read_text


def force_build_variable(root: Path) -> str | None:
    """Return the variable that stops setup.py from downloading a wheel by a guessed name."""
    found = re.search(r"""["'](\w+_FORCE_BUILD)["']""", read_text(root / "setup.py"))
    return found[1] if found else None


def force_build_value(root: Path) -> str:
    """Return the value that turns that variable on: "TRUE", or "1" if setup.py parses a number."""
    return "1" if re.search(r"int\(.*_FORCE_BUILD", read_text(root / "setup.py")) else "TRUE"


def imports_pkg_resources(root: Path) -> bool:
    return bool(re.search(r"(?m)^\s*(from|import) +pkg_resources\b", read_text(root / "setup.py")))


def project_files(root: Path) -> Iterator[Path]:
    """Yield the files in a project's folder, apart from git's and those of any venv in it."""
    for folder, children, files in os.walk(root):
        is_venv = folder != str(root) and ("pyvenv.cfg" in files or "conda-meta" in children)
        children[:] = [] if is_venv else [name for name in children if name != ".git"]
        yield from (Path(folder, name) for name in files)


def has_cuda_sources(root: Path) -> bool:
    return any(path.suffix == ".cu" for path in project_files(root))


def empty_submodules(root: Path) -> list[str]:
    """Return the git submodules that have not been fetched."""
    paths = re.findall(r'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$', read_text(root / ".gitmodules"))
    return [path for path in paths if not any((root / path).glob("[!.]*"))]


def setup_py_line(root: Path, number: int) -> str:
    return "".join(read_text(root / "setup.py").split("\n")[number - 1 : number]).strip()
