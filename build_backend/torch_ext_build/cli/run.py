"""`torch-ext-build run`: executes a command so that all of its compiles follow the plan."""

from __future__ import annotations

import argparse
import errno
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from .._util.cache import require_persistent_cache
from .._util.errors import BuildError
from .._util.log import log
from ..builder.request import Request
from ..builder.run_environment import before_any_run, command_environment
from ..launcher.process import replace_self
from ..probe.interpreter import inspect_interpreter
from ..spec import ConfigSettings
from ..spec.archs import format_archs
from ..spec.facts import Sourced
from ..spec.plan import Plan
from ..spec.planning import fetch_command
from ..spec.settings import given_settings

EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 126, 127  # as a shell's
# A script's first line, or the second where pip has wrapped a long or odd path for /bin/sh.
_SCRIPTS_PYTHON = re.compile(
    rb"""#!(?:/bin/sh\n'''exec' ["']?| ?)(/[^\n]*?/python[\d.t]*)["']?\s"""
)


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise BuildError("there is no command. Run: torch-ext-build run -- python train.py")
    request = Request.from_command(arguments.config, Path.cwd(), before_any_run(os.environ))
    cache = require_persistent_cache(request.settings.cache_root, "the launcher")
    is_named = request.settings.python is not None
    if not is_named and (python := _python_with_torch(words[0])):
        chosen = Sourced(str(python), "the command's interpreter")
        request = replace(request, settings=replace(request.settings, python=chosen))

    if request.settings.worker_prefix:
        log("`run` compiles where it runs, and not under `workers`", important=True)
        request = replace(request, settings=replace(request.settings, workers=None))

    mode = request.settings.fetch_toolkit.value
    fetch = mode != "off" and "on" in (mode, request.settings.cuda.value)
    plan = request.plan(fetch=fetch, whole=True)
    may_fetch = plan.lacks_toolkit and mode == "auto"
    if plan.lacks_toolkit:
        until = "until a run-time compile needs one" if may_fetch else "and none will be fetched"
        log(f"there is no CUDA toolkit {until}. To fetch it now, run: {fetch_command(plan.target)}")
    again = _fetching_command(arguments.config, plan) if may_fetch else None
    environ = command_environment(
        plan, cache, request.environ, again, _settings_command(plan), python_first=is_named
    )

    try:
        replace_self(words, environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell would run
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environ)
        log(f"error: cannot run {words[0]!r}: {error.strerror}.")
        return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANNOT_RUN


def _python_with_torch(program: str) -> Path | None:
    """Return the Python that `program` is, or that its #! line names, if that has torch."""
    if (found := shutil.which(program)) is None:
        return None
    python = Path(found).absolute()
    try:
        if not re.fullmatch(r"python[\d.t]*", python.name):
            with python.open("rb") as file:
                named = _SCRIPTS_PYTHON.match(file.read(4096))
            if named is None:
                return None
            python = Path(os.fsdecode(named[1]))
        return python if inspect_interpreter(python, dict(os.environ)).torch_dir else None
    except (BuildError, OSError):
        return None


def _settings_command(plan: Plan) -> list[str]:
    cuda, module = plan.cuda, "torch_ext_build.cli.package_settings"
    archs = format_archs(cuda.archs if cuda.archs_given or cuda.gpus else ()) if cuda else "off"
    return [sys.executable, "-m", module, str(Path.cwd()), archs]


def _fetching_command(config: ConfigSettings, plan: Plan) -> list[str]:
    """Return a `torch-ext-build run ... --` with the same settings that also fetches a toolkit."""
    python = str(plan.target.interpreter.executable)
    settings = {**given_settings(config), "python": python, "fetch-toolkit": "on"}
    options = [f"-Ctorch.{key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "torch_ext_build", "run", *options, "--"]
