"""The user's index settings as pip's variables, which keep passwords out of command lines."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...probe.installers.files import as_url, read_toml
from ...probe.installers.pip_config import install_defaults
from ...spec.pyproject import Project
from .uv_project import pinned_indexes

Option = tuple[str, str]
_LISTS = ("--extra-index-url", "--find-links", "--trusted-host")
_UV_VARIABLES = {
    "UV_INDEX_URL": "--index-url",
    "UV_DEFAULT_INDEX": "--index-url",
    "UV_INDEX": "--extra-index-url",
    "UV_EXTRA_INDEX_URL": "--extra-index-url",
    "UV_FIND_LINKS": "--find-links",
    "UV_INSECURE_HOST": "--trusted-host",
}


def index_variables(project: Project, prefix: Path, of_files: Sequence[Option]) -> dict[str, str]:
    """Return the variables that add uv's settings and those of requirements files to pip's.

    Where only one value can count, a file's wins over pip's, and pip's over uv's.
    """
    pips = install_defaults(os.environ, Path(sys.prefix))
    pips |= install_defaults(os.environ, prefix)
    uvs = list(_uv_options(project, os.environ))
    if any(name == "--index-url" for name, _ in of_files):  # as in pip, it replaces all others
        pips["--extra-index-url"] = os.devnull
    values: dict[str, list[str]] = {}
    for name, value in [*uvs, *pips.items(), *of_files]:
        values.setdefault(name, []).extend(value.split())
    variables = {}
    for name in ("--index-url", "--no-index", *_LISTS):
        if words := values.get(name):
            kept = dict.fromkeys(words if name in _LISTS else words[-1:])
            # pip takes an empty variable for unset.
            text = " ".join(word for word in kept if word != os.devnull) or " "
            variables[f"PIP{name[1:].upper().replace('-', '_')}"] = text
    return variables


def _uv_options(project: Project, environ: Mapping[str, str]) -> Iterator[Option]:
    """Yield uv's index settings as pip's options. Later ones override earlier ones."""
    for table, folder in _uv_tables(project, environ):
        for part in (table, table.get("pip", {})):
            for key in ("index-url", "extra-index-url", "find-links"):
                given = part.get(key, [])
                for value in given if isinstance(given, list) else [given]:
                    yield f"--{key}", as_url(str(value), folder)
            if part.get("no-index"):
                yield "--no-index", "1"
        # torch's own index has old copies of much else, and the target's torch stays anyway.
        used = {index for name, index in pinned_indexes(project).items() if name != "torch"}
        for index in filter(lambda index: isinstance(index, dict), table.get("index", [])):
            if "url" in index and (not index.get("explicit") or index.get("name") in used):
                url = _with_login(as_url(index["url"], folder), index.get("name", ""), environ)
                kind = "--index-url" if index.get("default") else "--extra-index-url"
                yield "--find-links" if index.get("format") == "flat" else kind, url
    for variable, option in _UV_VARIABLES.items():
        separator = "," if option == "--find-links" else None
        for value in filter(None, environ.get(variable, "").split(separator)):
            name, url = value.split("=", 1) if re.match(r"[\w.-]+=", value) else ("", value)
            url = url if option == "--trusted-host" else as_url(url, Path())
            yield option, _with_login(url, name, environ)


def _uv_tables(project: Project, environ: Mapping[str, str]) -> Iterator[tuple[Any, Path]]:
    """Yield uv's configuration tables, each with the folder that its paths are relative to."""
    if named := environ.get("UV_CONFIG_FILE"):
        paths = [Path(named)]
    elif environ.get("UV_NO_CONFIG"):
        return
    else:
        users = Path(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
        paths = [Path("/etc/uv/uv.toml"), users / "uv/uv.toml", project.root / "uv.toml"]
    yield from ((read_toml(path), path.parent) for path in paths)
    if not (named or paths[-1].is_file()):
        yield project.table("tool", "uv"), project.root


def _with_login(url: str, index: str, environ: Mapping[str, str]) -> str:
    """Return an index's URL with the login from its UV_INDEX_NAME_* variables, if any."""
    prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', index.upper())}_"
    user, password = (quote(environ.get(prefix + key, ""), "") for key in ("USERNAME", "PASSWORD"))
    return url.replace("://", f"://{user}:{password}@", 1) if user or password else url
