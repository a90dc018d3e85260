"""Gives a package its settings when pip or uv builds it under `run`."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from . import downloads, imports
from .options import STARTUP_VARIABLE

# In the command line of a project's backend, as pip, uv or a person starts it.
_SIGNS = ("_in_process.py", "<pip-setuptools-caller>", "backend.build_", "_for_build_")
_SECONDS = 300


def apply_settings(command: list[str]) -> None:
    """If this process builds the project in its folder, ask `command` for its settings."""
    is_backend = any(sign in word for word in sys.orig_argv for sign in _SIGNS)
    is_backend |= "setup.py" in map(os.path.basename, sys.argv[:1] + sys.orig_argv[1:2])
    if not (is_backend and any(map(os.path.isfile, ("setup.py", "pyproject.toml")))):
        return
    import subprocess  # late: this module loads at every start

    environ = {name: value for name, value in os.environ.items() if name != STARTUP_VARIABLE}
    asked = subprocess.run(
        [*command, os.getcwd(), sys.executable],
        env=environ,
        cwd="/",
        stdout=-1,
        timeout=_SECONDS,
        check=False,
    )
    if asked.returncode:
        os._exit(1)  # Python would ignore an exception here
    settings = json.loads(asked.stdout)
    if unset := {n: v for n, v in settings["variables"].items() if v and not os.environ.get(n)}:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **unset})
    if settings["block_download"]:
        imports.after_import("urllib.request", downloads.refuse_wheels)
    if options := settings["options"]:
        imports.after_import("setuptools.build_meta", lambda module: _add_options(module, options))


def _add_options(build_meta: Any, options: list[str]) -> None:
    def wrap(run_setup: Any) -> Any:
        def with_options(*args: Any, **named: Any) -> Any:
            if {"bdist_wheel", "editable_wheel"}.intersection(sys.argv):
                sys.argv += [word for word in options if word not in sys.argv or word[0] != "-"]
            return run_setup(*args, **named)

        return with_options

    build_meta._BuildMetaBackend.run_setup = wrap(build_meta._BuildMetaBackend.run_setup)
