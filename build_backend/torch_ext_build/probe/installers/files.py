"""Reads an installer's input files. What cannot be read counts as empty."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..._util.files import read_text
from ...spec.pyproject import parse_toml


def read_toml(path: Path | None, *keys: str) -> dict[str, Any]:
    """Return the table under these keys."""
    table = parse_toml(read_text(path)) if path else {}
    for key in keys:
        table = table[key] if isinstance(table.get(key), dict) else {}
    return table


def local_path(name: str, folder: Path) -> Path:
    """Return the file that a path or a file: URL names."""
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return Path(os.path.abspath(folder / os.path.expanduser(name)))


def as_url(name: str, folder: Path) -> str:
    return name if "://" in name else local_path(name, folder).as_uri()
