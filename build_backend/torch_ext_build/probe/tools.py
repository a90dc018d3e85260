"""Checks for the tools that a build needs. Each error gives the command that installs the tool."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from .._util.errors import BuildError, pip_install
from ..spec.facts import release_of

PIP = "pip>=23.1,<27"


def require_package(name: str, oldest: str) -> None:
    cure = f"Run: {pip_install(f'{name}>={oldest}')}"
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise BuildError(f"{name} is not installed. {cure}") from None
    if release_of(version) < release_of(oldest):
        raise BuildError(f"{name} {version} is too old. {cure}")


def require_pip() -> None:
    """Raise unless pip is of a release whose insides the commands know."""
    if not is_satisfied(PIP):
        cure = (
            pip_install(PIP)
            if importlib.util.find_spec("pip")
            else f"{sys.executable} -m ensurepip"
        )
        raise BuildError(f"{PIP} is not installed. Run: {cure}")


def is_satisfied(text: str) -> bool:
    """Whether this environment satisfies a requirement."""
    from packaging.requirements import Requirement  # late: this module must load without it

    requirement = Requirement(text)
    found = importlib.metadata.distributions(name=requirement.name)
    return any(requirement.specifier.contains(d.version, prereleases=True) for d in list(found)[:1])


def require_cmake_and_ninja() -> None:
    missing = []
    if not (os.environ.get("CMAKE_EXECUTABLE") or _has_tool("cmake") or shutil.which("cmake3")):
        missing.append("cmake")
    chosen_by_user = os.environ.get("CMAKE_GENERATOR") or os.environ.get("CMAKE_MAKE_PROGRAM")
    if not (chosen_by_user or _has_tool("ninja") or shutil.which("make")):
        missing.append("ninja")
    if missing:
        raise BuildError(f"{' and '.join(missing)} not found. Run: {pip_install(*missing)}")


def _has_tool(name: str) -> bool:
    package = importlib.util.find_spec(name)
    # A project's own cmake/ folder is a namespace package, which has no origin.
    return bool(shutil.which(name) or (package and package.origin))


def python_include_dirs() -> list[Path]:
    folders = dict.fromkeys(Path(sysconfig.get_path(name)) for name in ("include", "platinclude"))
    return [folder for folder in folders if folder.is_dir()]


def require_python_headers() -> None:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise BuildError(
            f"Python's headers are missing (no Python.h in {folder}). "
            f"Run: apt install {python}-dev  (or: dnf install {python}-devel)"
        )


def pybind11_include_dir() -> Path | None:
    """Return the include folder of the pybind11 package, for modules that do not link torch."""
    package = importlib.util.find_spec("pybind11")
    if package is None or package.origin is None:
        return None
    return Path(importlib.import_module("pybind11").get_include())
