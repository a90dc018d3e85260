"""Installs the launcher for a plan, with the shims and variables that route compilers to it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._util.environ import prepend
from .._util.files import make_folder_once, write_script
from ..launcher.main import CACHE_KEY_VARIABLES, LAUNCHER_VARIABLE
from ..launcher.shim import COMPILER_CACHES, shim_name, shim_text
from ..probe.compiler import compilers_on_path
from ..spec.flags import launcher_rules
from ..spec.plan import Plan

_PACKAGE = "_torch_ext_build"  # the name of the copy
_ROOT = Path(__file__).parents[1]
_COPIED = ("_util/lock.py", "launcher/**/*.py", "builder/startup/*.py")
_MAIN = """import sys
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

    folder: Path  # named by a digest of its code, rules and shims
    shims: Mapping[str, Path]  # by the variable that names each

    def build_key(self, plan: Plan, inputs: object) -> str:
        """Return a name that changes whenever objects from an earlier build must not be reused.

        ninja cannot see what the launcher changes. `inputs` is whatever else it would miss.
        """
        identity = [self.folder, plan.target.interpreter.abi, plan.torch.git_version, inputs]
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]
        return f"torch-{'.'.join(map(str, plan.torch.release))}-{digest}"

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that route a build's compilers through this launcher."""
        variables = {name: str(path) for name, path in self.shims.items()}
        for name in _CMAKE_LAUNCHERS:
            if Path(environ.get(name, "")).name in ("", *COMPILER_CACHES):
                variables[name] = str(self.folder / "before-compiler")
        # A project may run a compiler cache ahead of the launcher. That cache must hash the
        # rules, since one command gives different objects under different plans.
        for name in CACHE_KEY_VARIABLES:
            variables[name] = prepend(self.folder / "main.py", environ.get(name))
        return {
            **variables,
            LAUNCHER_VARIABLE: str(self.folder),
            "TORCH_NO_COMPILER_WRAPPER": "1",
            "PATH": prepend(self.folder / "bin", environ.get("PATH")),
            "PYTHONPATH": prepend(self.folder / "python", environ.get("PYTHONPATH")),
        }


def install_launcher(plan: Plan, home: Path, *, editable: bool, own_cmake: bool) -> Launcher:
    """Copy the launcher, its rules and its shims into `home`, unless they are there.

    It is a copy because an editable install may compile again after the backend is gone.
    """
    rules = launcher_rules(
        plan,
        home,
        editable=editable,
        maps_every_source=own_cmake,
        repeatable="SOURCE_DATE_EPOCH" in os.environ,
    )
    # The base interpreter outlasts a build environment.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    host = [str(plan.cuda.toolkit.host_compiler)] if plan.cuda else []
    compilers = {"CC": [*plan.compilers.cc], "CXX": [*plan.compilers.cxx], "CUDAHOSTCXX": host}
    named = {name: f"{name}/{shim_name(words)}" for name, words in compilers.items() if words}
    shims = {path: compilers[name] for name, path in named.items()}
    shims |= {f"bin/{name}": [name] for name in compilers_on_path(os.environ)}
    files = {
        f"python/{_PACKAGE}/{path.relative_to(_ROOT)}": path.read_bytes()
        for pattern in _COPIED
        for path in sorted(_ROOT.glob(pattern))
    }
    files["python/sitecustomize.py"] = files[f"python/{_PACKAGE}/builder/startup/sitecustomize.py"]
    files["main.py"] = _MAIN.format(package=_PACKAGE, rules=rules).encode()
    digest = hashlib.sha256(ascii([python, shims, files]).encode()).hexdigest()[:12]
    folder = home / "launchers" / digest

    def fill(new: Path) -> None:
        for name, data in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)
        for name, words in shims.items():
            write_script(new / name, shim_text(str(folder), words))
        launch = f'#!/bin/sh\nexec {shlex.quote(python)} -IS {folder}/main.py "$@"\n'
        write_script(new / "launch", launch)
        before = _BEFORE_COMPILER.format(home=home, variable=LAUNCHER_VARIABLE, folder=folder)
        write_script(new / "before-compiler", before)

    make_folder_once(folder, fill)
    with contextlib.suppress(OSError):
        os.utime(folder)  # for `cache prune`
    return Launcher(folder, {name: folder / path for name, path in named.items()})
