"""The C and C++ compilers of a build."""

from __future__ import annotations

import os
import shlex
import shutil
import sysconfig

from .._util.errors import BuildError
from .._util.run import run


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
    answer = run([*command, f"-std=c++{cxx_standard}", "-fsyntax-only", "-x", "c++", os.devnull])
    if not answer.ok:
        raise BuildError(
            f"this torch needs C++{cxx_standard}, which {shlex.join(command)} cannot compile "
            f"({answer.error_summary}). Install a newer compiler and set CXX to it."
        )


COMPILER_CACHES = ("ccache", "sccache")
