"""Installs the launcher for a plan, with the shims and variables that route compilers to it."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._util.files import digest_of, restore_files
from .._util.run import prepend
from ..launcher import LAUNCHER_VARIABLE, OTHER_CACHES_OFF
from ..launcher.compiler_cache import ON_MISS_SCRIPT
from ..launcher.shim import COMPILER_CACHES, shim_name, shim_text
from ..probe.compiler import compilers_on_path
from ..probe.torch import library_sizes
from ..spec.environment import is_of_tools
from ..spec.flags import launcher_rules
from ..spec.plan import Plan

_PACKAGE = "_torch_ext_build"  # the name of the copy
_ROOT = Path(__file__).parents[1]
_COPIED = ("_util/lock.py", "launcher/**/*.py", "launcher/**/*.h", "builder/startup/*.py")
_MAIN = """import gc, sys
gc.disable()
sys.path.append(__file__.rpartition("/")[0] + "/python")
from {package}.launcher.main import main
main({rules!a})
"""
# CMake's compiler launcher. It catches a compiler that the project names by path, with no shim.
_BEFORE_COMPILER = """#!/bin/sh
case $1 in {home}/launchers/* | {home}/views/* | {home}/compilers/*) exec "$@";; esac
exec "${{{variable}:-{folder}}}/launch" 1 "$@"
"""
_CMAKE_LAUNCHERS = [
    f"CMAKE_{language}_{tool}_LAUNCHER"
    for language in ("C", "CXX", "CUDA")
    for tool in ("COMPILER", "LINKER")
]


@dataclass(frozen=True)
class Launcher:
    """An installed copy of the launcher, with one plan's rules."""

    folder: Path
    shims: Mapping[str, Path]  # by the variable that names each
    build_key: str  # changes whenever objects from an earlier build must not be reused
    needs: list[Path]  # the folders of the cache that a compile uses
    python: Path  # which runs it

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that route a build's compilers through this launcher."""
        variables = {name: str(path) for name, path in self.shims.items()}
        for name in _CMAKE_LAUNCHERS:
            if Path(environ.get(name, "")).name in ("", *COMPILER_CACHES):
                variables[name] = str(self.folder / "before-compiler")
        return {
            **variables,
            **OTHER_CACHES_OFF,
            LAUNCHER_VARIABLE: str(self.folder),
            "TORCH_NO_COMPILER_WRAPPER": "1",
            "PATH": prepend(self.folder / "bin", environ.get("PATH")),
            "PYTHONPATH": prepend(self.folder / "python", environ.get("PYTHONPATH")),
        }


def install_launcher(
    plan: Plan, home: Path, environ: Mapping[str, str], *, editable: bool, own_cmake: bool
) -> Launcher:
    """Copy the launcher, its rules and its shims into `home`, unless they are there.

    It is a copy because an editable install may compile again after the backend is gone. ninja
    sees only the shims' paths, so those change with all that it would miss.
    """
    rules = launcher_rules(
        plan,
        home,
        editable=editable,
        maps_every_source=own_cmake,
        repeatable="SOURCE_DATE_EPOCH" in environ,
    )
    # The base interpreter outlasts a build environment.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    host = [str(plan.cuda.toolkit.host_compiler)] if plan.cuda else []
    compilers = {"CC": [*plan.compilers.cc], "CXX": [*plan.compilers.cxx], "CUDAHOSTCXX": host}
    named = {name: f"{name}/{shim_name(words)}" for name, words in compilers.items() if words}
    shims = {path: compilers[name] for name, path in named.items()}
    if named.get("CUDAHOSTCXX") == "CUDAHOSTCXX/gcc":  # nvcc links with the g++ beside that
        shims["CUDAHOSTCXX/g++"] = [str(Path(host[0]).with_name("g++"))]
    shims |= {f"bin/{name}": [name] for name in compilers_on_path(environ)}
    files = {
        f"python/{_PACKAGE}/{path.relative_to(_ROOT)}": path.read_bytes()
        for pattern in _COPIED
        for path in sorted(_ROOT.glob(pattern))
    }
    files["python/sitecustomize.py"] = files[f"python/{_PACKAGE}/builder/startup/sitecustomize.py"]
    files["main.py"] = _MAIN.format(package=_PACKAGE, rules=rules).encode()
    programs = [words[0] for words in compilers.values() if words and os.path.exists(words[0])]
    unseen = [
        {name: value for name, value in environ.items() if _is_unseen(name)},
        [(os.path.getsize(path), os.path.getmtime(path)) for path in programs],
        [plan.target.interpreter.abi, plan.torch.git_version, library_sizes(plan.torch)],
    ]
    folder = home / "launchers" / digest_of(python, shims, files, unseen)[:12]
    scripts = {name: shim_text(str(folder), words) for name, words in shims.items()} | {
        "launch": f'#!/bin/sh\nexec {shlex.quote(python)} -IS {folder}/main.py "$@"\n',
        "before-compiler": _BEFORE_COMPILER.format(
            home=home, variable=LAUNCHER_VARIABLE, folder=folder
        ),
        "on-miss": ON_MISS_SCRIPT,
    }
    restore_files(folder, files | {name: os.fsencode(text) for name, text in scripts.items()})
    key = f"torch-{'.'.join(map(str, plan.torch.release))}-{folder.name[:8]}"
    needs = [folder, *([plan.cuda.view, plan.cuda.toolkit.root] if plan.cuda else [])]
    cache = Path(plan.compilers.cache or "/")
    needs += [cache.parents[1]] if cache.is_relative_to(home) else []  # a fetched one
    paths = {name: folder / path for name, path in named.items()}
    return Launcher(folder, paths, key, needs, Path(python))


def _is_unseen(name: str) -> bool:
    """Whether a compiler reads this variable by itself, or CMake does on its first run only."""
    return is_of_tools(name) and name.endswith(("FLAGS", "PATH")) and not name.startswith("CMAKE")
