"""Reads the requirements files given with -r. Errors name the file and the line."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import decode
from ...probe.installers.files import as_url, local_path
from ...probe.installers.requirements import LINE_GRAMMAR, logical_lines
from ...spec.pyproject import Project, load_project
from .source import Source, parse_source

_FOR_INDEXES = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host", "--no-index")
_FOR_RESOLVING = (
    "--pre",
    "--prefer-binary",
    "--no-binary",
    "--only-binary",
    "--require-hashes",
    "--no-require-hashes",
    "--only-final",
    "--all-releases",
)
_IGNORED = ("--use-feature", "--no-build-isolation")


@dataclass
class Wanted:
    """The sources, constraints and index options that a command was given."""

    sources: list[Source] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    index_options: list[tuple[str, str]] = field(default_factory=list)
    resolver_options: list[str] = field(default_factory=list)
    projects: list[Project] = field(default_factory=list)  # whose [tool.uv] applies
    _open_files: list[str] = field(default_factory=list)

    def read(self, name: str, folder: Path = Path(), *, constraints: bool = False) -> None:
        """Add a file's requirements, and those of the files that it names."""
        if re.match("https?://", name):
            raise BuildError(f"{name} is not on this machine. Download it, and name the file.")
        path = local_path(name, folder)
        if os.path.realpath(path) in self._open_files:
            raise BuildError(f"{path} includes itself. Remove that line.")
        try:
            text = decode(path.read_bytes())
        except OSError as error:
            raise BuildError(f"cannot read {path}: {error.strerror}.") from None
        if path.name == "pyproject.toml":
            self.projects.append(project := load_project(path.parent))
            self.sources += map(parse_source, project.dependencies)
            return
        if path.suffix in (".toml", ".lock"):
            raise BuildError(
                f"{path} is no requirements file. Export it as one, as `uv export` does."
            )
        self._open_files.append(os.path.realpath(path))
        for number, line in logical_lines(text, os.environ):
            try:
                self._add(line, path.parent, constraints=constraints)
            except BuildError as error:
                raise BuildError(f"{path}, line {number}: {error}") from None
        self._open_files.pop()

    def add_editable(self, text: str) -> None:
        """Add an -e source. Only a folder is editable: a repository is built like any other."""
        source = parse_source(text, names=())
        self.sources.append(replace(source, editable=bool(source.path and source.path.is_dir())))

    def _add(self, line: str, folder: Path, *, constraints: bool) -> None:
        if unset := re.search(r"\$\{([A-Z0-9_]+)\}", line):
            raise BuildError(f"the variable {unset[1]} is not set. Set it, or change the line.")
        text, *options = re.split(r"(?:^|\s)(?=-)", line, maxsplit=1)
        if not text:
            self._read_options(line, folder)
        elif constraints:
            self.constraints.append(replace(parse_source(text), options="".join(options)).line)
        else:
            self.sources.append(replace(parse_source(text), options="".join(options)))

    def _read_options(self, line: str, folder: Path) -> None:
        """Apply a line of options, such as `-r FILE` or `--index-url URL`."""
        if editable := re.fullmatch(r"(?:-e\s*|--editable[\s=]+)(.+)", line):
            self.add_editable(re.sub(r"""^(["'])(.*)\1$""", r"\2", editable[1]))
            return
        try:
            arguments = LINE_GRAMMAR.parse(shlex.split(line))
        except ValueError as error:
            raise BuildError(f"{line!r} cannot be read ({error}).") from None
        for option, value in arguments.options:
            if option in ("--requirement", "--constraint"):
                name = " ".join([value or "", *arguments.words])  # uv needs no quotes for spaces
                self.read(name, folder, constraints=option == "--constraint")
            elif option == "--find-links":
                base = folder if os.path.exists(folder / (value or "")) else Path()
                self.index_options.append((option, as_url(value or "", base)))
            elif option in _FOR_INDEXES:
                self.index_options.append((option, "1" if value is None else value))
            elif option not in (*_FOR_RESOLVING, *_IGNORED):
                raise BuildError(f"{option} is no option of a requirements file. Remove it.")
        self.resolver_options += arguments.only(_FOR_RESOLVING)
