"""Adds what the files given with -r and -c ask for. pip parses them, and errors name the line."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._util.errors import BuildError
from ..._util.run import run
from ...probe.installers.files import as_url, local_path
from ...probe.installers.requirements import LINE_GRAMMAR
from ...probe.interpreter import report_in
from ...probe.tools import require_pip
from ...spec.pyproject import load_project
from .source import editable_source, parse_source
from .wanted import Wanted

_SCRIPT = Path(__file__).with_name("scripts") / "read_requirements.py"
_SECONDS = 300
_FOR_INDEXES = {
    "index_url": "--index-url",
    "extra_index_urls": "--extra-index-url",
    "find_links": "--find-links",
    "trusted_hosts": "--trusted-host",
}
_FOR_RESOLVING = (
    *("--pre", "--prefer-binary", "--no-binary", "--only-binary", "--only-final"),
    *("--require-hashes", "--no-require-hashes", "--all-releases"),
)


def read_file(wanted: Wanted, name: str, *, constraints: bool = False) -> None:
    """Add a requirements file, a pyproject.toml or a lock file."""
    path = local_path(name, Path())
    if not re.match("https?://", name):
        name = str(path)
        if not path.exists():
            raise BuildError(f"cannot read {path}: No such file or directory.")
    if path.suffix in (".toml", ".lock"):
        if constraints or not path.is_file():
            raise BuildError(f"{name} must be a file on this machine, and be given with -r.")
        _read_project_file(wanted, path)
        return
    lines = _lines_of(name, constraints)
    if not (lines or constraints or name == os.devnull) and path.exists() and not path.is_file():
        raise BuildError(f"{name} gave nothing. Check the command that feeds it.")
    for line in lines:
        try:
            _add_line(wanted, line)
        except BuildError as error:
            raise BuildError(f"{line['file']}, line {line['number']}: {error}") from None


@functools.cache  # a pipe can be read only once, and there may be several targets
def _lines_of(name: str, constraints: bool) -> list[dict[str, Any]]:
    require_pip()
    command = [sys.executable, str(_SCRIPT), name, str(constraints)]
    result = run(command, seconds=_SECONDS, inherit=True)
    report: dict[str, Any] = report_in(result) if result.ok else {"error": result.error_summary}
    if "error" in report:
        raise BuildError(f"pip cannot read {name}: {report['error']}")
    return list(report["lines"])


def _read_project_file(wanted: Wanted, path: Path) -> None:
    if path.name == "pyproject.toml":
        wanted.add_project(load_project(path.parent))
    elif path.name == "uv.lock" or path.suffix == ".toml":
        wanted.projects.append(load_project(path.parent))
        wanted.use_lock(path)
    else:
        raise BuildError(
            f"{path} is no uv.lock. Export it as a pylock.toml or a requirements file."
        )


def _add_line(wanted: Wanted, line: Mapping[str, Any]) -> None:
    if unset := re.search(r"\$\{([A-Z0-9_]+)\}", f"{line['text']} {line['options']}"):
        raise BuildError(f"the variable {unset[1]} is not set. Set it, or change the line.")
    if line["text"]:
        source = replace(parse_source(line["text"]), options=line["options"])
        if line["is_constraint"]:
            wanted.constraints.append(source.line)
        else:
            wanted.sources.append(source)
    elif line["editables"]:
        pairs = ((k, v if isinstance(v, list) else [v]) for k, v in line["config"].items())
        words = [f"--config-settings={key}={value}" for key, values in pairs for value in values]
        source = editable_source(line["editables"][0])
        wanted.sources.append(replace(source, options=shlex.join(words)))
    else:
        _add_options(wanted, line)


def _add_options(wanted: Wanted, line: Mapping[str, Any]) -> None:
    folder = Path(line["file"]).parent
    for key, option in _FOR_INDEXES.items():
        for value in [line[key]] if isinstance(line[key], str) else line[key] or []:
            base = folder if os.path.exists(folder / value) else Path()
            wanted.index_options.append(
                (option, as_url(value, base) if key == "find_links" else value)
            )
    wanted.index_options += [("--no-index", "1")] * line["no_index"]
    wanted.resolver_options += LINE_GRAMMAR.parse(shlex.split(line["options"])).only(_FOR_RESOLVING)
