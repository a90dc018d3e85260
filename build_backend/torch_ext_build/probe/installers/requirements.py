"""Collects the requirements of a pip or `uv pip` command, reading files as pip does."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._util.files import read_text
from ...spec.pyproject import torch_requirements_among
from ..frontend import Frontend
from ..pins import Pin, wheel_version
from .arguments import Grammar
from .files import as_url, local_path, read_toml
from .locks import pylock_pins

# The options that a line of a requirements file may hold.
LINE_GRAMMAR = Grammar(
    "--requirement,-r= --constraint,-c= --editable,-e= --index-url,--pypi-url,-i= "
    "--extra-index-url= --find-links,-f= --trusted-host= --no-index --pre --prefer-binary "
    "--no-binary= --only-binary= --require-hashes --use-feature= --no-build-isolation "
    "--only-final= --all-releases= --no-require-hashes",
    abbreviations=True,
)
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--no-index", "--trusted-host", "--pre")


@dataclass
class Requirements:
    frontend: Frontend
    named: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    locked: list[Pin] = field(default_factory=list)
    index_lines: list[str] = field(default_factory=list)
    _seen: set[tuple[str, bool]] = field(default_factory=set)

    def add(self, text: str, *, constraint: bool = False) -> None:
        """Add a requirement. A bare path or URL of torch becomes `torch @ URL`."""
        location, semicolon, marker = text.partition(";")
        is_torch = wheel_version(location.strip()) or re.search(r"[#&]egg=torch(&|$)", location)
        if direct := re.match(r"torch\s*(\[.*?\])?\s*@\s*", location, re.IGNORECASE):
            location = location[direct.end() :]
        if is_torch or direct:
            text = f"torch @ {as_url(location.strip(), self.frontend.cwd)} {semicolon}{marker}"
        (self.constraints if constraint else self.named).append(text.strip())

    def read(self, name: str, folder: Path | None = None, *, constraint: bool = False) -> None:
        """Add a file's requirements, and those of the files that it names."""
        path = local_path(name, folder or self.frontend.cwd)
        if (key := (os.path.realpath(path), constraint)) in self._seen:
            return
        self._seen.add(key)
        if re.fullmatch(r"pylock\.([^.]+\.)?toml", path.name):
            self.locked += pylock_pins(path)
        elif path.name == "pyproject.toml":
            for text in read_toml(path, "project").get("dependencies", []):
                self.add(text, constraint=constraint)
        else:
            for _, line in logical_lines(read_text(path), self.frontend.environ):
                text, *options = re.split(r"(?:^|\s)(?=-)", line, maxsplit=1)
                if text:
                    self.add(text, constraint=constraint)
                elif options:
                    self._read_options(options[0], path.parent)

    def read_group(self, option: str) -> None:
        """Add a dependency group, given as `[FILE:]NAME`."""
        file, _, name = option.rpartition(":")
        groups = read_toml(self.frontend.cwd / (file or "pyproject.toml"), "dependency-groups")
        pending = [name]
        while pending:
            for entry in groups.pop(pending.pop(), []):
                if isinstance(entry, str):
                    self.add(entry)
                else:
                    pending.append(entry.get("include-group"))

    @contextlib.contextmanager
    def replaced_by(self, requirements: Sequence[str]) -> Iterator[list[str | Path]]:
        """Yield -r and -c options for other requirements, with the same indexes and constraints."""
        with tempfile.TemporaryDirectory(prefix="torch-ext-build-") as folder:
            named, constraints = Path(folder, "requirements.txt"), Path(folder, "constraints.txt")
            named.write_text("\n".join([*self.index_lines, *requirements]), "utf-8", "replace")
            constraints.write_text("\n".join(self.constraints), "utf-8", "replace")
            yield ["-r", named, "-c", constraints]

    def _read_options(self, line: str, folder: Path) -> None:
        """Apply a line of options, such as `-r FILE` or `--index-url URL`."""
        try:
            arguments = LINE_GRAMMAR.parse(shlex.split(line))
        except ValueError:
            return
        for option in ("--requirement", "--constraint"):
            for name in arguments.values(option):
                # uv reads a name with spaces without quotes.
                whole = " ".join([name, *arguments.words])
                self.read(whole, folder, constraint=option == "--constraint")
        for text in arguments.values("--editable"):
            self.add(text)
        self.index_lines += arguments.only(_INDEX_OPTIONS)
        for link in arguments.values("--find-links"):
            base = folder if os.path.exists(folder / link) else self.frontend.cwd
            self.index_lines.append(f"--find-links={as_url(link, base)}")


def logical_lines(text: str, environ: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    """Yield a file's numbered lines: joined, without comments, and with ${NAME} expanded."""
    start, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        # A backslash does not continue a line that is all comment.
        start, joined = start or number, joined + ("" if line.lstrip()[:1] == "#" else line)
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        if code := re.sub(r"\s#.*", "", joined).strip():
            yield start, re.sub(r"\$\{([A-Z0-9_]+)\}", lambda m: environ.get(m[1]) or m[0], code)
        start, joined = 0, ""


def torch_pins(texts: Sequence[str]) -> tuple[Pin, ...]:
    return tuple(map(Pin.of, torch_requirements_among(texts)))
