"""poetry. It builds in a venv of its own, while other threads install other packages."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ..._util.errors import BuildError
from ...spec.pyproject import marker_holds
from ..pins import Pin, Pins
from .arguments import Grammar
from .base import Candidate, Installer, nearest
from .files import as_url, read_toml
from .index_page import find_torch_wheel
from .locks import Entry, locked_pin, torch_entries
from .requirements import torch_pins


class Poetry(Installer):
    name = "poetry"
    grammar = Grammar("--project,-P= --directory,-C= --extras,-E= --with= --without= --only=")

    @property
    def syncs(self) -> bool:
        return self.command in ("install", "sync", "update")

    def candidates(self, prefix: Path) -> Iterator[Candidate]:
        """Yield the environment that `poetry env info` names, then poetry's base interpreter.

        poetry is asked because its choice depends on its settings and on state in its cache.
        """
        output = self.frontend.run(
            "env", "info", "--executable", *self.arguments.only(["--project"])
        )
        if output and output[0].strip():
            python = Path(output[0].strip().splitlines()[-1])
            yield Candidate(python, "the poetry project's environment", certain=True)
        # With virtualenvs.create off, it installs into the Python under its own venv.
        base = Path(sys.base_prefix, "bin", f"python{sys.version_info[0]}.{sys.version_info[1]}")
        yield Candidate(base, "the interpreter that poetry runs on")

    @cached_property
    def pins(self) -> Pins:
        if not self.syncs:
            return Pins()
        if self._entries:
            return Pins(locked=[self._pin(entry) for entry in self._entries])
        project = read_toml(self._root / "pyproject.toml", "project")
        return Pins(torch_pins(project.get("dependencies", [])))

    def build_requirement(self, pin: Pin, python: Path) -> str:
        """Return the requirement for torch, with a URL if it is from an explicit source.

        poetry does not search explicit sources for build requirements.
        """
        sources = self._settings.get("source", [])
        explicit = [each.get("name") for each in sources if each.get("priority") == "explicit"]
        for entry in self._entries:
            source = entry.get("source", {})
            if source.get("reference") not in explicit:
                continue
            names = [file.get("file") for file in entry.get("files", [])]
            if url := find_torch_wheel(source["url"], names):
                return f"torch @ {url}"
            raise BuildError(
                f"{python} has yet to get {pin}, and the build cannot fetch it from the explicit "
                f"source {source['reference']!r}, which may need a login. Install torch first, "
                "for instance with: poetry install --no-directory"
            )
        return pin.requirement

    @cached_property
    def _root(self) -> Path:
        # The working directory already reflects --directory.
        start = self.frontend.cwd / (self.arguments.value("--project") or "")
        pyproject = nearest(start, "pyproject.toml")
        return pyproject.parent if pyproject else start

    @cached_property
    def _settings(self) -> Entry:
        return read_toml(self._root / "pyproject.toml", "tool", "poetry")

    @cached_property
    def _entries(self) -> list[Entry]:
        """The lock file's torches that `install` or `sync` selects.

        Other commands write the lock file only when they end, so it may be out of date.
        """
        if self.command not in ("install", "sync"):
            return []
        return list(filter(self._selects, torch_entries(self._root / "poetry.lock")))

    def _selects(self, entry: Entry) -> bool:
        """Whether the command's groups and extras, and the markers, select a lock entry."""
        extras = self._names("--extras")
        if self.arguments.has("--all-extras"):
            extras = list(read_toml(self._root / "poetry.lock", "extras"))
        markers = entry.get("markers", "")
        for group in filter(self._installs_group, entry.get("groups", ["main"])):
            marker = markers.get(group, "") if isinstance(markers, dict) else markers
            if any(marker_holds(marker, extra) for extra in extras or [""]):
                return True
        return False

    def _installs_group(self, group: str) -> bool:
        if only := self._names("--only"):
            return group in only
        optional = self._settings.get("group", {}).get(group, {}).get("optional")
        asked = group in self._names("--with") or self.arguments.has("--all-groups")
        return group not in self._names("--without") and (asked or not optional)

    def _names(self, option: str) -> list[str]:
        return " ".join(self.arguments.values(option)).replace(",", " ").split()

    def _pin(self, entry: Entry) -> Pin:
        source = entry.get("source", {})
        is_direct = source.get("type") in ("url", "file")
        return locked_pin(entry, as_url(source["url"], self._root) if is_direct else None)
