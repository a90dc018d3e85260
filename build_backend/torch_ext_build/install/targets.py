"""Makes a target in the cache: a venv with one torch, for one Python."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from .._util.cache import require_persistent_cache
from .._util.errors import BuildError
from .._util.files import digest_of, is_sealed, mark_used, scratch_folder, seal
from .._util.lock import locked
from .._util.log import log, log_output
from .._util.process import follow
from .._util.redact import redact
from .._util.run import run
from ..builder.request import Request
from ..probe.installers.pip_config import install_defaults
from ..probe.interpreter import inspect_interpreter
from ..probe.target_torch import OLDEST_TORCH
from ..probe.tools import require_pip
from ..spec.facts import Interpreter
from ..spec.pyproject import TARGET_VERSION
from .resolve.pip import make_venv, pip_command, without_pip_settings
from .resolve.pip_errors import PipOutput
from .sources.indexes import Routes, index_variables
from .sources.overrides import Overrides
from .sources.uv_project import UvSources
from .sources.wanted import Wanted

_OLDEST_PYTHON = 10
_SECONDS = 3 * 3600
# Of pip's settings a target gets only these. Others would change what it holds, or where.
_NETWORK_OPTIONS = (
    *("index-url", "extra-index-url", "find-links", "no-index", "trusted-host", "proxy", "cert"),
    *("client-cert", "keyring-provider", "timeout", "default-timeout", "retries"),
    *("resume-retries", "cache-dir", "no-cache-dir", "use-feature", "use-deprecated"),
)
# Prints the real path of a CPython that has its headers, after its version and ABI flags.
_ASK_PYTHON = (
    "import os, sys, sysconfig as s; os.stat(s.get_path('include') + '/Python.h');"
    "print(sys.implementation.name, s.get_python_version() + sys.abiflags,"
    " os.path.realpath(sys._base_executable))"
)


@dataclass(frozen=True)
class TargetChoice:
    """The versions that --torch and --python-version name."""

    torch: str
    python: str

    @classmethod
    def parse(cls, torch: str, python: str | None) -> TargetChoice:
        return cls(_torch_version(torch), _python_version(python))

    @property
    def requirement(self) -> str:
        """A version of two numbers stands for its newest release."""
        return f"torch=={self.torch}{'.*' * bool(re.fullmatch(r'[0-9]+[.][0-9]+', self.torch))}"

    def __str__(self) -> str:
        return f"torch {self.torch} for Python {self.python}"


def _torch_version(text: str) -> str:
    try:
        version = Version(re.sub(r"^(torch)?[-= ]*", "", text.strip().lower()))
    except InvalidVersion:
        version = Version("0")
    if version.release[:2] < OLDEST_TORCH:
        raise BuildError(
            f"--torch {text}: name one version, 2.4 or later, as in 2.8.0 or 2.8.0+cu126. In YAML, "
            'quote it: "2.10".'
        )
    return str(version)


def _python_version(text: str | None) -> str:
    if text is None:
        return f"3.{sys.version_info.minor}"
    found = re.fullmatch(r"(?:python|py|cp)?3\.?(\d\d)(?:\.\d+)?", text.strip().lower())
    if not found or int(found[1]) < _OLDEST_PYTHON:
        raise BuildError(
            f'--python-version {text}: name 3.10 or a later one. In YAML, quote it: "3.10".'
        )
    return f"3.{found[1]}"


def without_other_torch(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment whose search paths lead to no torch, as those of an image may."""
    cleaned = dict(environ)
    for name, sign in (("PYTHONPATH", "torch/__init__.py"), ("LD_LIBRARY_PATH", "libc10.so")):
        if name in environ:
            folders = environ[name].split(os.pathsep)
            cleaned[name] = os.pathsep.join(f for f in folders if not Path(f, sign).exists())
    return cleaned


def make_target(choice: TargetChoice, request: Request, wanted: Wanted) -> Path:
    """Return the Python of a target, which is first made from the user's indexes if need be."""
    cache = require_persistent_cache(request.settings.cache_root, "the target")
    project = wanted.projects[0]
    indexes = index_variables(project, Path(sys.prefix), wanted.index_options)
    routes = Routes.of(project, wanted.index_options)
    environ = {**request.environ, **indexes}
    python = _find_python(choice.python) or request.fetcher_of(environ).python(choice.python)
    interpreter = inspect_interpreter(python, environ)
    TARGET_VERSION.set(interpreter.version)
    if place := tie_torch(routes, wanted):
        raise BuildError(
            f"[tool.uv.sources] takes torch from {place}, and --torch takes it from an index. "
            "Install that torch, and leave out --torch."
        )
    key = digest_of(choice, python, redact(ascii([indexes, asdict(routes)])))[:8]
    folder = cache / "targets" / f"torch-{choice.torch}-{choice.python}-{key}"
    with locked(folder.with_name(f".{folder.name}"), partial(log, important=True)):
        if not is_sealed(folder):
            shutil.rmtree(folder, ignore_errors=True)
            log(
                f"fetching {choice.requirement} for Python {choice.python} into {folder}: with "
                "CUDA's libraries about 4 GB, and 7 GB on disk, under their own licences",
                important=True,
            )
            try:
                _fill(folder, interpreter, choice, routes, environ)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        mark_used(folder)
    return folder / "bin/python"


def tie_torch(routes: Routes, wanted: Wanted) -> str:
    """Follow [tool.uv.sources] to torch's index. Return the place, if it names another kind."""
    for project in wanted.projects:
        for name, entry in UvSources(project, wanted.selection).entries():
            if name == "torch" and "index" in entry:
                routes.tie(name, str(entry["index"]), project)
            if name == "torch":
                return str(entry.get("url") or entry.get("path") or entry.get("git") or "")
    return ""


def _find_python(version: str) -> Path | None:
    for program in filter(None, (sys.executable, shutil.which(f"python{version}"))):
        answer = run([program, "-I", "-c", _ASK_PYTHON]).output.strip()
        if answer.startswith(lead := f"cpython {version} "):
            return Path(answer.removeprefix(lead))
    return None


def _fill(
    folder: Path,
    python: Interpreter,
    choice: TargetChoice,
    routes: Routes,
    environ: Mapping[str, str],
) -> None:
    require_pip()
    options = install_defaults(environ, Path(sys.prefix))
    kept = {name: options[f"--{name}"] for name in _NETWORK_OPTIONS if f"--{name}" in options}
    environ = {
        **without_pip_settings(environ),
        **{f"PIP_{name.upper().replace('-', '_')}": value for name, value in kept.items()},
    }
    make_venv(python, folder)
    output = PipOutput([], {})

    def on_output(lines: list[str]) -> None:
        log_output(lines)
        output.follow(lines)

    command = [*pip_command(folder, routes, Overrides()), "install", "--only-binary=:all:"]
    with scratch_folder(folder.parent) as scratch:
        command += ["--no-compile", choice.requirement]
        status = follow(
            command, on_output, env={**environ, "TMPDIR": str(scratch)}, seconds=_SECONDS
        )
    (folder / "rules.json").unlink()  # it has the indexes' logins
    if status:
        raise BuildError(
            f"{choice} cannot be fetched: {output.error()}\n  Name another version, or its index "
            "with --extra-index-url."
        )
    # This leaves bytecode for what each build imports, even where the user's Pythons write none.
    code = "import torch, torch.utils.cpp_extension"
    run([folder / "bin/python", "-I", "-c", code], env=environ, seconds=600)
    seal(folder)
