"""Which interpreter will run the wheel, seen from inside a front end's build isolation."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._util.errors import BuildError
from ..model.facts import Interpreter, Sourced, Target
from .frontend import Frontend
from .interpreter import inspect_interpreter

# Where build, pip and uv put their throwaway environments.
_BUILD_ENVIRONMENT = re.compile(r"/(pip-)?build-env-[^/]+(/|$)|/builds-v\d+/")


@dataclass(frozen=True)
class Candidate:
    python: Path
    reason: str
    # The wheel goes here for sure, so another environment's torch would be the wrong one.
    certain: bool = False


def is_build_environment(path: str | Path) -> bool:
    return _BUILD_ENVIRONMENT.search(str(path)) is not None


def is_isolated() -> bool:
    return is_build_environment(sys.prefix) or is_build_environment(os.getenv("PYTHONPATH", ""))


def find_target(
    setting: Sourced[str] | None, frontend: Frontend, *, any_python: bool = False
) -> Target:
    """The target has no torch only if no interpreter that could be meant has one."""
    environ = _users_environment(frontend)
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
    """This interpreter as the build sees it, with the build requirements on its path."""
    return inspect_interpreter(Path(sys.executable), dict(os.environ))


def _named_target(
    setting: Sourced[str], frontend: Frontend, environ: Mapping[str, str], any_python: bool
) -> Target:
    python = _python_at(frontend.which(setting.value) or Path(setting.value))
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


def _users_environment(frontend: Frontend) -> dict[str, str]:
    """Undo what isolation did to Python's search path."""
    isolated = is_isolated()
    original = frontend.environ if isolated else os.environ
    environ = dict(os.environ)
    for name in ("PYTHONPATH", "PYTHONNOUSERSITE"):
        environ.pop(name, None)
    if not is_build_environment(original.get("PYTHONPATH", "")):
        folders = filter(None, original.get("PYTHONPATH", "").split(os.pathsep))
        environ["PYTHONPATH"] = os.pathsep.join(str(frontend.cwd / folder) for folder in folders)
        environ["PYTHONNOUSERSITE"] = original.get("PYTHONNOUSERSITE", "")
    return environ


def _python_at(path: Path) -> Path:
    return path / "bin" / "python" if os.path.isdir(path) else path


def candidates(frontend: Frontend, prefix: Path, executable: Path) -> Iterator[Candidate]:
    """Interpreters that may be the target, the most likely first."""
    if not is_build_environment(prefix):
        if frontend.is_pip or frontend.is_uv:
            yield Candidate(executable, "the interpreter that the installer runs", certain=True)
        yield Candidate(executable, "the interpreter that runs the build")
    elif frontend.is_uv:
        yield from _uv_candidates(frontend)
    else:
        for python in (_creator_of(prefix), frontend.interpreter):
            if python is not None:
                reason = "the interpreter that made the build environment"
                yield Candidate(python, reason, certain=frontend.is_pip)
    yield from _activated(frontend, certain=False)


def _creator_of(prefix: Path) -> Path | None:
    try:
        config = os.fsdecode((prefix / "pyvenv.cfg").read_bytes())
    except OSError:
        return None
    match = re.search(r"^command = (.+?) -m venv ", config, re.MULTILINE)
    return Path(match[1]) if match else None


def _activated(frontend: Frontend, *, certain: bool) -> Iterator[Candidate]:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        folder = frontend.environ.get(variable)
        if folder and not is_build_environment(folder):
            # uv prefers a .venv to conda's base environment.
            base = (
                variable == "CONDA_PREFIX" and frontend.environ.get("CONDA_DEFAULT_ENV") == "base"
            )
            if not (certain and base):
                reason = f"the activated environment, {variable}"
                yield Candidate(frontend.cwd / folder / "bin" / "python", reason, certain)


def _uv_candidates(uv: Frontend) -> Iterator[Candidate]:
    """Follow uv's own order. Its working directory already reflects --directory."""
    if uv.uv_command in (None, "tool"):
        return
    if uv.uv_project and "--active" not in uv.argv:
        name = uv.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
        yield from _venvs_above(uv.uv_project, name, "the uv project's environment", certain=True)
        return
    certain = uv.uv_command != "build"
    request = uv.option("--python", "-p") or uv.environ.get("UV_PYTHON")
    if request:
        python = uv.cwd / request if os.path.isdir(uv.cwd / request) else uv.which(request)
        # A version, such as 3.12 or python3.12, selects among the environments below.
        if python and ("/" in request or python.is_dir()):
            yield Candidate(_python_at(python), "named by uv's --python", certain)
    system = "--system" in uv.argv or uv.environ.get("UV_SYSTEM_PYTHON", "").lower() in (
        "1",
        "true",
    )
    if not system:
        yield from _activated(uv, certain=certain)
        yield from _venvs_above(uv.cwd, ".venv", "the .venv that uv uses", certain=certain)
    for folder in uv.environ.get("PATH", "").split(os.pathsep):
        if not (system and os.path.isfile(Path(folder).parent / "pyvenv.cfg")):
            for name in (f"python{sysconfig.get_python_version()}", "python3"):
                yield Candidate(uv.cwd / folder / name, "the first Python on PATH", certain=True)


def _venvs_above(start: Path, name: str, reason: str, *, certain: bool) -> Iterator[Candidate]:
    for folder in (start, *start.parents):
        yield Candidate(folder / name / "bin" / "python", reason, certain)
