"""The C and C++ compilers of a build, its compiler cache, and nvcc's host compiler."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from .._util.errors import BuildError
from .._util.run import run
from ..launcher import OTHER_CACHES_OFF
from ..launcher.shim import COMPILER_CACHES, compiler_words, shim_name
from ..spec.facts import Compilers, Interpreter

_COMPILER_NAME = re.compile(r"([\w.]+-)*(cc|gcc|clang|c\+\+|g\+\+|clang\+\+)(-[\d.]+)?")
_CCBIN = re.compile(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)")


def find_compilers(
    python: Interpreter, environ: Mapping[str, str], own_cache: str | None = None
) -> Compilers:
    """Return CC and CXX, else the compilers that built Python, else the usual ones.

    `own_cache` is the ccache to use if the user has no compiler cache.
    """

    which = partial(shutil.which, path=environ.get("PATH", ""))

    def find(variable: str, *usual: str) -> tuple[str, ...]:
        if words := _words(variable, environ):
            return (which(words[0]) or words[0], *words[1:])
        pythons = (python.variables.get(variable) or "").split()[:1]
        condas = sorted(map(str, python.executable.parent.glob(f"*-conda-*-{usual[0]}")))
        found = filter(None, map(which, [*pythons, *usual, *condas]))
        return tuple(found)[:1]

    mentions = " ".join(environ.get(n, "") for n in ("CXX", "CC", "CMAKE_CXX_COMPILER_LAUNCHER"))
    named = [word for word in re.split("[ ;]", mentions) if Path(word).name in COMPILER_CACHES]
    cache, config = next(filter(None, map(which, [*named, *COMPILER_CACHES])), own_cache), {}
    if environ.get("CCACHE_DISABLE") == OTHER_CACHES_OFF["CCACHE_DISABLE"]:  # by an outer build
        environ = {name: value for name, value in environ.items() if name != "CCACHE_DISABLE"}
    if cache and Path(cache).name == "ccache":
        listing = run([cache, "--show-config"], env=environ).output
        config = dict(re.findall(r"(?m)\) (disable|prefix_command) = (.*)", listing))
    is_off = environ.get("CCACHE_DISABLE") or config.get("disable") == "true"
    return Compilers(
        cc=find("CC", "cc", "gcc", "clang"),
        cxx=find("CXX", "c++", "g++", "clang++") or ("c++",),
        cache=None if is_off else cache,
        prefix=tuple(config.get("prefix_command", "").split()),
        is_cache_off=bool(is_off),
    )


def _words(variable: str, environ: Mapping[str, str]) -> list[str]:
    given = environ.get(variable, "").strip()
    try:
        return compiler_words(given)
    except ValueError as error:
        raise BuildError(
            f"{variable}={given!r} is not a command ({error}). Correct or unset it."
        ) from None


def require_compiler(compilers: Compilers, cxx_standard: int, environ: Mapping[str, str]) -> None:
    """Raise BuildError unless the C++ compiler exists and supports this standard."""
    command = compilers.cxx
    cure = "Run: apt install g++  (or: dnf install gcc-c++), or set CXX to a compiler."
    if not shutil.which(command[0]):
        origin = " (from CXX)" if environ.get("CXX") else ""
        raise BuildError(f"no C++ compiler: {command[0]!r}{origin} was not found. {cure}")
    flags = [f"-std=c++{cxx_standard}", "-fsyntax-only", "-x", "c++", os.devnull]
    result = run([*command, *flags], env=environ)
    if not result.ok:
        raise BuildError(
            f"this torch needs C++{cxx_standard}, which {shlex.join(command)} cannot compile "
            f"({result.error_summary}). Install a newer compiler and set CXX to it."
        )


def host_compilers(compilers: Compilers, environ: Mapping[str, str]) -> list[str]:
    """Return the host compilers to try with nvcc, in order.

    One that the user has named for nvcc is the only one. Otherwise CC comes first, as in torch,
    then CXX, and then any g++.
    """
    flags = " ".join(environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
    named = [*_CCBIN.findall(flags)[::-1], environ.get("CUDAHOSTCXX"), environ.get("NVCC_CCBIN")]
    if first := next(filter(None, named), None):
        return [shutil.which(first) or first]
    given = [compilers.cc] if environ.get("CC", "").strip() else []
    # nvcc takes one program, with neither wrappers nor arguments.
    own = [
        next((word for word in words if Path(word).name == shim_name(list(words))), words[0])
        for words in (*given, compilers.cxx)
    ]
    others = map(shutil.which, ["g++", *(f"g++-{number}" for number in range(20, 8, -1))])
    return list(
        dict.fromkeys([*(shutil.which(name) or name for name in own), *filter(None, others)])
    )


def compilers_on_path(environ: Mapping[str, str]) -> list[str]:
    """Return the names of the compilers on PATH, which a Makefile or a script may call."""
    folders = filter(os.path.isdir, environ.get("PATH", "").split(os.pathsep))
    names = {name for f in folders if os.access(f, os.R_OK) for name in os.listdir(f)}
    return sorted(filter(_COMPILER_NAME.fullmatch, names))
