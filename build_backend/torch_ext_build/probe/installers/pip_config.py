"""The defaults that pip takes from its configuration files and from PIP_* variables."""

from __future__ import annotations

import configparser
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._util.files import read_text
from ..frontend import Frontend

SYSTEM_FILE = Path("/etc/pip.conf")


def pip_defaults(frontend: Frontend, command: str, prefix: Path, isolated: bool) -> dict[str, str]:
    """Return values by option name, for a pip that runs in the environment at `prefix`."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _files(frontend.environ, prefix, isolated):
        with contextlib.suppress(configparser.Error):
            parser.read_string(read_text(frontend.cwd / path))
    pairs = [pair for name in ("global", command) if name in parser for pair in parser.items(name)]
    if not isolated:
        pairs += [(k[4:], v) for k, v in frontend.environ.items() if k.startswith("PIP_")]
    return {"--" + k.lower().replace("_", "-").lstrip("-"): v for k, v in pairs if v}


def install_defaults(environ: Mapping[str, str], prefix: Path) -> dict[str, str]:
    """Return the defaults of a `pip install` that we run ourselves."""
    return pip_defaults(Frontend((), environ, Path.cwd()), "install", prefix, isolated=False)


def _files(environ: Mapping[str, str], prefix: Path, isolated: bool) -> Iterator[Path]:
    """Yield the configuration files that pip reads. Later ones override earlier ones."""
    named = environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return
    for folder in (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep):
        yield Path(folder, "pip/pip.conf")
    yield SYSTEM_FILE
    if not isolated and not (named and os.path.exists(named)):
        home = Path(environ.get("HOME") or os.path.expanduser("~"))
        yield home / ".pip/pip.conf"
        yield Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")
    yield prefix / "pip.conf"
    if named:
        yield Path(named)
