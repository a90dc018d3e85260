"""Which torch the front end's command is about to install: front ends build first."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from ..config.pyproject import torch_requirements_among
from .frontend import Frontend, option_values

_FILE_OPTIONS = ("-r", "--requirement", "--requirements", "-c", "--constraint", "--constraints")
_LOCKED_TORCH = re.compile(r'^\[\[package\]\]\nname = "torch"\nversion = "([^"+]+)', re.MULTILINE)


def requested_torch(frontend: Frontend) -> list[Requirement]:
    """As in `pip install torch==2.8.0 .`, in files given with -r or -c, or in uv.lock."""
    if locked := locked_torch(frontend):
        return [Requirement(f"torch=={locked}")]
    if not frontend.installs:
        return []
    return torch_requirements_among([*frontend.argv, *_lines(frontend.argv, frontend.cwd, set())])


def locked_torch(frontend: Frontend) -> str | None:
    """The version, less its local label, that `uv sync` will install, if the lock has just one."""
    start = frontend.uv_project
    locks = (folder / "uv.lock" for folder in ((start, *start.parents) if start else ()))
    versions = set(_LOCKED_TORCH.findall(next(filter(None, map(_text, locks)), "")))
    return versions.pop() if len(versions) == 1 else None


def _lines(words: Sequence[str], folder: Path, seen: set[Path]) -> Iterator[str]:
    for path in (folder / name for name in option_values(words, *_FILE_OPTIONS)):
        if path.resolve() not in seen:
            seen.add(path.resolve())
            for line in _text(path).replace("\\\n", " ").splitlines():
                yield re.split(r"(?:^|\s)(?:#|--hash)", line)[0].strip()
                yield from _lines(line.split()[:2], path.parent, seen)


def _text(path: Path) -> str:
    """Empty for what cannot be read, such as a URL or a pipe. The guard then has the last word."""
    try:
        data = path.read_bytes() if path.is_file() else b""
    except OSError:
        return ""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # from PowerShell's >
    return data.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\r\n", "\n")
