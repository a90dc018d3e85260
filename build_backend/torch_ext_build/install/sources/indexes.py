"""The user's index settings as variables and routes for pip, so that no command has a password."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from ..._util.errors import BuildError
from ...probe.installers.files import as_url, read_toml
from ...probe.installers.pip_config import install_defaults
from ...spec.pyproject import Project
from .uv_project import uv_root

Option = tuple[str, str]
_LISTS = ("--extra-index-url", "--find-links", "--trusted-host")
_UV_VARIABLES = {
    "UV_INDEX_URL": "--index-url",
    "UV_DEFAULT_INDEX": "--index-url",
    "UV_INDEX": "--extra-index-url",
    "UV_EXTRA_INDEX_URL": "--extra-index-url",
    "UV_FIND_LINKS": "--find-links",
}


@dataclass(frozen=True)
class Index:
    """One entry of uv's `index` list."""

    name: str
    url: str  # with its login
    is_flat: bool = False
    absent_codes: Sequence[int] = (404,)  # the answers after which the next index is asked

    def with_login(self, url: str) -> str:
        """Return a file's URL with the index's login, if both have one scheme and host."""
        ours, theirs = urlsplit(self.url), urlsplit(url)
        is_same = (ours.scheme, ours.netloc.rpartition("@")[2]) == theirs[:2]
        return theirs._replace(netloc=ours.netloc).geturl() if is_same else url


@dataclass
class Routes:
    """Where each package is looked up, in place of on all of pip's indexes."""

    files: dict[str, list[str]] = field(default_factory=dict)  # a lock's
    tied: dict[str, Index] = field(default_factory=dict)
    first: list[Index] = field(default_factory=list)  # the first that has a name supplies it

    @classmethod
    def of(cls, project: Project, options: Sequence[Option]) -> Routes:
        """Return uv's indexes in its order, unless its index-strategy takes the best of all."""
        tables = list(_uv_tables(project, os.environ))[::-1]
        strategies = (
            part.get("index-strategy") for t, _ in tables for part in (t.get("pip", {}), t)
        )
        strategy = os.environ.get("UV_INDEX_STRATEGY") or next(filter(None, strategies), "")
        if strategy == "unsafe-best-match":
            return cls()
        first = [*_from_variable("UV_INDEX"), *_from_variable("UV_EXTRA_INDEX_URL")]
        last: list[Index] = []
        for table, folder in tables:
            for entry in (entry for entry in _index_entries(table) if not entry.get("explicit")):
                (last if entry.get("default") else first).append(
                    _index_of(entry, folder, os.environ)
                )
            for part in (table.get("pip", {}), table):
                given = part.get("extra-index-url", [])
                urls = given if isinstance(given, list) else [given]
                first += [_index_of({"url": str(url)}, folder, os.environ) for url in urls]
        defaults = (
            *map(os.environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL")),
            dict(options).get("--index-url"),
        )
        return cls(first=first + ([] if any(defaults) else last[:1]))

    def tie(self, name: str, index: str, project: Project) -> None:
        if not (known := _named_indexes(project).get(index)):
            raise BuildError(
                f"[tool.uv.sources] ties {name} to the index {index}, which no [[tool.uv.index]] "
                "defines. Add it there, with its name and url."
            )
        self.tied[name] = known

    def lock(self, files: Mapping[str, list[str]], project: Project) -> None:
        """Take these packages from these files alone, with the login of their index."""
        self.files = dict(files)
        for index in (*_named_indexes(project).values(), *self.first):
            self.files = {n: list(map(index.with_login, urls)) for n, urls in self.files.items()}


def _named_indexes(project: Project) -> dict[str, Index]:
    tables = [*_uv_tables(project, os.environ), (project.table("tool", "uv"), project.root)]
    entries = ((entry, folder) for table, folder in tables for entry in _index_entries(table))
    return {e.get("name", ""): _index_of(e, folder, os.environ) for e, folder in entries}


def _from_variable(variable: str, separator: str | None = None) -> Iterator[Index]:
    for value in filter(None, os.environ.get(variable, "").split(separator)):
        name, url = value.split("=", 1) if re.match(r"[\w.-]+=", value) else ("", value)
        yield _index_of({"name": name, "url": url}, Path(), os.environ)


def _index_entries(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [entry for entry in table.get("index", []) if isinstance(entry, dict) and "url" in entry]


def _index_of(entry: Mapping[str, Any], folder: Path, environ: Mapping[str, str]) -> Index:
    name = entry.get("name", "")
    url = _with_login(as_url(entry["url"], folder), name, environ)
    # As in uv: PyTorch's index answers 403 for what it lacks.
    codes = entry.get("ignore-error-codes", [403] * url.startswith("https://download.pytorch.org/"))
    return Index(name, url, entry.get("format") == "flat", [404, *codes])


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
        for entry in (entry for entry in _index_entries(table) if not entry.get("explicit")):
            index = _index_of(entry, folder, environ)
            kind = "--index-url" if entry.get("default") else "--extra-index-url"
            yield "--find-links" if index.is_flat else kind, index.url
    for variable, option in _UV_VARIABLES.items():
        separator = "," if option == "--find-links" else None
        yield from ((option, index.url) for index in _from_variable(variable, separator))
    yield from (("--trusted-host", host) for host in environ.get("UV_INSECURE_HOST", "").split())


def _uv_tables(project: Project, environ: Mapping[str, str]) -> Iterator[tuple[Any, Path]]:
    """Yield uv's configuration tables, each with the folder that its paths are relative to."""
    project = uv_root(project)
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
