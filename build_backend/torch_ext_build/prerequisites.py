"""Tools that a build needs, each missing one reported with the command that installs it."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from .errors import BuildError
from .process import ask


def pip_install(*requirements: str, python: str | Path = sys.executable) -> str:
    return shlex.join([str(python), "-m", "pip", "install", *requirements])


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def require_package(name: str, oldest: str) -> None:
    cure = f"Run: {pip_install(f'{name}>={oldest}')}"
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise BuildError(f"{name} is not installed. {cure}") from None
    if release_of(version) < release_of(oldest):
        raise BuildError(f"{name} {version} is too old. {cure}")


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
    folders = list(dict.fromkeys(Path(sysconfig.get_path(k)) for k in ("include", "platinclude")))
    if not (folders[0] / "Python.h").is_file():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise BuildError(
            f"Python's headers are missing (no Python.h in {folders[0]}). "
            f"Run: apt install {python}-dev  (or: dnf install {python}-devel)"
        )
    return [folder for folder in folders if folder.is_dir()]


def pybind11_include_dir() -> Path | None:
    """The headers of PyPI's pybind11, for modules that do not link torch."""
    package = importlib.util.find_spec("pybind11")
    if package is None or package.origin is None:
        return None
    return Path(importlib.import_module("pybind11").get_include())


def _pythons_compiler() -> str:
    return str(sysconfig.get_config_var("CXX") or "c++").split()[0]


def compiler_variables() -> dict[str, str]:
    """scikit-build-core assumes the compiler that built Python, which may not be installed."""
    if os.environ.get("CXX") or shutil.which(_pythons_compiler()):
        return {}
    return {"CXX": cxx_command()[0], "CC": os.environ.get("CC", "cc")}


def cxx_command() -> list[str]:
    """The C++ compiler of the build, with any arguments given in CXX."""
    given = os.environ.get("CXX", "").strip()
    if not given:
        usual = (_pythons_compiler(), "c++", "g++", "clang++")
        return [next(filter(None, map(shutil.which, usual)), "c++")]
    if shutil.which(given):
        return [given]
    try:
        return shlex.split(given)
    except ValueError as error:
        raise BuildError(
            f"CXX={given!r} is not a command ({error}). Correct or unset it."
        ) from None


def require_compiler(cxx_standard: int) -> None:
    command = cxx_command()
    cure = "Run: apt install g++  (or: dnf install gcc-c++), or set CXX to a compiler."
    if not shutil.which(command[0]):
        origin = " (from CXX)" if os.environ.get("CXX") else ""
        raise BuildError(f"no C++ compiler: {command[0]!r}{origin} was not found. {cure}")
    answer = ask([*command, f"-std=c++{cxx_standard}", "-fsyntax-only", "-x", "c++", os.devnull])
    if not answer.ok:
        raise BuildError(
            f"this torch needs C++{cxx_standard}, which {shlex.join(command)} cannot compile "
            f"({answer.complaint}). Install a newer compiler and set CXX to it."
        )
