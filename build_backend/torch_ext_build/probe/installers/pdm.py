"""pdm. It builds with the project's interpreter, while other threads install other packages."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ...spec.pyproject import marker_holds
from ..pins import Pin, Pins
from .arguments import Grammar
from .base import Installer, nearest
from .locks import Entry, locked_pin, torch_entries, url_of

_SYNCING_COMMANDS = ("install", "sync", "add", "update", "remove")


class Pdm(Installer):
    name = "pdm"
    grammar = Grammar(
        "--project,-p= --lockfile,-L= --config,-c= --group,--with,-G= --without= "
        "--prod,--production",
        abbreviations=True,
    )

    @cached_property
    def pins(self) -> Pins:
        if self.command not in _SYNCING_COMMANDS or self.arguments.has("--no-sync", "--dry-run"):
            return Pins()
        cwd, environ = self.frontend.cwd, self.frontend.environ
        start = cwd / (self.arguments.value("--project") or environ.get("PDM_PROJECT", ""))
        named = self.arguments.value("--lockfile") or environ.get("PDM_LOCKFILE")
        lock = cwd / named if named else nearest(start, "pdm.lock", "pylock.toml")
        if lock is None:
            return Pins()
        entries = torch_entries(lock) or torch_entries(lock, "packages")  # the latter in a pylock
        pins = [_pin(entry, lock.parent) for entry in entries if self._selects(entry)]
        # A package that is needed with extras is listed once for each set of them.
        return Pins(locked=list(dict.fromkeys(pins)))

    def _selects(self, entry: Entry) -> bool:
        """Whether the command's groups and this machine's markers select a lock entry."""
        groups = set(entry.get("groups", ["default"])) - self._groups("--without")
        asked = self._groups("--group")
        if self.arguments.has("--prod") and ":all" not in asked:
            groups &= {"default", *asked}
        return bool(groups) and marker_holds(entry.get("marker", ""))

    def _groups(self, option: str) -> set[str]:
        return set(",".join(self.arguments.values(option)).split(","))


def _pin(entry: Entry, root: Path) -> Pin:
    if url := url_of(entry.get("archive", entry), root):
        return locked_pin(entry, url.replace("file:///${PROJECT_ROOT}", root.as_uri()))
    # pdm leaves the local label out of its lock, and keeps any build of the locked version.
    version = locked_pin(entry).version
    return Pin(SpecifierSet(f"=={version}" if version else ""))
