"""Finds the target, the interpreter that will run the wheel, from inside build isolation."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._util.errors import BuildError
from .._util.run import prepend
from ..spec.facts import Interpreter, Sourced, Target
from .frontend import Frontend
from .installers import installer_for
from .installers.base import Candidate, python_at
from .interpreter import inspect_interpreter
from .isolation import has_build_environment, is_build_environment, is_isolated

# Names the folder with the packages that `install` has yet to put in the target.
STAGE_VARIABLE = "_TORCH_EXT_BUILD_STAGE"
# Names the libraries there that torch will load in place of its present ones.
PRELOAD_VARIABLE = "_TORCH_EXT_BUILD_PRELOAD"


def find_target(
    setting: Sourced[str] | None,
    frontend: Frontend,
    own: Mapping[str, str],
    *,
    any_python: bool = False,
) -> Target:
    """Return the first candidate that has torch or is certain, or else the first candidate.

    `own` is the build's environment.
    """
    environ = _users_environment(frontend, own)
    if setting is not None:
        return _named_target(setting, frontend, environ, any_python)
    notices: list[str] = []
    torchless: Target | None = None
    seen: set[Path] = set()
    for candidate in candidates(frontend, Path(sys.prefix), Path(sys.executable)):
        if candidate.python in seen or not os.path.isfile(candidate.python):
            continue
        seen.add(candidate.python)
        try:
            interpreter = _inspect(candidate.python, environ, any_python)
        except BuildError as error:
            notices.append(f"passed over {candidate.python} ({candidate.reason}): {error}")
            continue
        target = Target(interpreter, candidate.reason, tuple(notices))
        if interpreter.torch_dir or candidate.certain:
            return target
        torchless = torchless or target
    return torchless or Target(own_interpreter(), "no other was found", tuple(notices))


def own_interpreter() -> Interpreter:
    """Return this interpreter as the build sees it, with the build requirements on its path."""
    return inspect_interpreter(Path(sys.executable), dict(os.environ))


def _named_target(
    setting: Sourced[str], frontend: Frontend, environ: Mapping[str, str], any_python: bool
) -> Target:
    python = python_at(frontend.which(setting.value) or Path(setting.value))
    try:
        return Target(_inspect(python, environ, any_python), setting.source)
    except BuildError as error:
        raise BuildError(
            f"cannot build for {setting.value!r}, named by {setting.source}: {error}. Name a "
            f"Python {sysconfig.get_python_version()} interpreter or its venv, or run the build "
            "with the interpreter you want."
        ) from None


def _inspect(python: Path, environ: Mapping[str, str], any_python: bool) -> Interpreter:
    interpreter = inspect_interpreter(python, environ)
    own_abi = sysconfig.get_config_var("SOABI")
    if interpreter.abi != own_abi and not any_python:
        raise BuildError(f"its Python ABI is {interpreter.abi}, and this build's is {own_abi}")
    return interpreter


def _users_environment(frontend: Frontend, own: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables with the user's PYTHONPATH, from before isolation."""
    isolated = is_isolated()
    original = frontend.environ if isolated else own
    environ = dict(own)
    for name in ("PYTHONPATH", "PYTHONNOUSERSITE"):
        environ.pop(name, None)
    if not has_build_environment(original.get("PYTHONPATH", "")):
        folders = filter(None, original.get("PYTHONPATH", "").split(os.pathsep))
        environ["PYTHONPATH"] = os.pathsep.join(str(frontend.cwd / folder) for folder in folders)
        environ["PYTHONNOUSERSITE"] = original.get("PYTHONNOUSERSITE", "")
    if staged := environ.get(STAGE_VARIABLE):
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, (staged, environ.get("PYTHONPATH"))))
    if preload := environ.get(PRELOAD_VARIABLE):
        environ["LD_PRELOAD"] = prepend(preload, environ.get("LD_PRELOAD"))
    return environ


def candidates(frontend: Frontend, prefix: Path, executable: Path) -> Iterator[Candidate]:
    """Yield the interpreters that may be the target, the most likely first."""
    installer = installer_for(frontend)
    if is_build_environment(prefix):
        yield from installer.candidates(prefix)
    elif installer.name:
        yield Candidate(executable, "the interpreter that the installer runs", certain=True)
    else:
        yield Candidate(executable, "the interpreter that runs the build")
    yield from installer.activated(certain=False)
