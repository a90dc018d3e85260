"""Chooses pip or uv for the backend's own installs, with the user's index settings."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from .._util.errors import BuildError
from .._util.run import run
from ..probe.frontend import Frontend, option_values

_INDEX_OPTIONS = (
    ("--index-url", "-i", "--default-index"),
    ("--extra-index-url", "--index"),
    ("--find-links", "-f"),
    ("--trusted-host",),
)


def install_command(python: Path, frontend: Frontend, environ: Mapping[str, str]) -> list[str]:
    """Return `pip install` or `uv pip install` for that interpreter, with no package yet.

    It inherits the user's variables and configuration files. The front end's index options are
    added.
    """
    options = []
    if frontend.is_pip or frontend.is_uv:
        for names in _INDEX_OPTIONS:
            options += [f"{names[0]}={value}" for value in option_values(frontend.argv, *names)]
        options += [word for word in frontend.argv if word in ("--no-index", "--offline")]
    uv = frontend.which(frontend.argv[0]) if frontend.is_uv else shutil.which("uv")
    hosts = [str(python), sys.executable, os.path.realpath(sys.executable)]
    for host in () if frontend.is_uv and uv else dict.fromkeys(hosts):
        if run([host, "-m", "pip", "--version"], env=environ).ok:
            other = [] if host == str(python) else ["--python", str(python)]
            return [host, "-m", "pip", *other, "install", "--progress-bar=off", *options]
    if uv is None:
        raise BuildError(f"neither pip nor uv was found. Run: {python} -m ensurepip")
    uv = Path(uv).with_name("uv")  # and not uvx
    return [str(uv), "pip", "install", "--python", str(python), "--quiet", *options]
