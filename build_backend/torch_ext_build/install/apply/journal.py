"""Keeps the wheels in the target while pip installs them, so that a later run can finish."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.lock import locked
from ..._util.log import log
from ..sources.installed import Installed, installed_in

_FOLDER, _ENTRY, _FORMAT = ".torch-ext-build-unfinished", "journal.json", 1
# Gets a folder of wheels, and the names of those to install.
Install = Callable[[Path, Mapping[str, str]], None]


class Journal:
    """The installation that is under way in a site-packages folder, if there is one."""

    def __init__(self, site: Path) -> None:
        self._site, self._folder = site, site / _FOLDER

    @property
    def is_unfinished(self) -> bool:
        return (self._folder / _ENTRY).exists()

    def require_writable(self) -> None:
        """Raise if the target cannot be written. pip would find out last, or take ~/.local."""
        nearest = next(folder for folder in (self._site, *self._site.parents) if folder.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise BuildError(
                f"cannot write to {self._site}: {error.strerror}. Make a venv over this Python "
                "with `python -m venv --system-site-packages DIR`, and install into that."
            ) from None

    def install(self, wheels: Path, versions: Mapping[str, str], install: Install) -> None:
        """Move a folder of wheels into the target, and install them from there."""
        with locked(self._site, log):
            self._finish(install)
            before = installed_in([self._site])
            entry = {
                "format": _FORMAT,
                "versions": versions,
                "before": {name: before[name].identity for name in versions.keys() & before.keys()},
                "stashes": [path.name for path in self._site.glob("~*")],
            }
            (wheels / f"{_ENTRY}.new").write_text(json.dumps(entry), encoding="utf-8")
            try:
                shutil.move(wheels, self._folder)
            except OSError as error:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise BuildError(f"cannot write to {self._site}: {error}") from None
            (self._folder / f"{_ENTRY}.new").rename(self._folder / _ENTRY)
            self._finish(install)

    def resume(self, install: Install) -> None:
        with locked(self._site, log):
            self._finish(install)

    def _finish(self, install: Install) -> None:
        if self.is_unfinished:
            entry = json.loads((self._folder / _ENTRY).read_bytes())
            if entry["format"] != _FORMAT:
                raise BuildError(f"a later torch-ext-build has left {self._folder}. Run that one.")
            try:
                self._install(entry["versions"], entry["before"], install)
            except BuildError as error:
                raise BuildError(
                    f"{error} The next `install` or `repair` finishes this installation, unless "
                    f"you delete {self._folder}."
                ) from None
            # pip moves old files to such names, and a killed pip leaves them.
            for path in self._site.glob("~*"):
                if path.name not in entry["stashes"]:
                    shutil.rmtree(path, ignore_errors=True)
            (self._folder / _ENTRY).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _install(
        self, versions: Mapping[str, str], before: Mapping[str, str], install: Install
    ) -> None:
        """Install each package, unless it has since been replaced by this build or another."""
        for each in map(Installed, self._site.glob("*.dist-info")):
            is_ours = each.name in versions and each.version in ("", versions[each.name])
            if is_ours and each.identity != before.get(each.name) and not _is_whole(each):
                shutil.rmtree(each.info)  # pip refuses to replace it
        found = installed_in([self._site])
        done = {
            name for name in versions.keys() & found if found[name].identity != before.get(name)
        }
        if left := {name: version for name, version in versions.items() if name not in done}:
            install(self._folder, left)
        # If a file has moved between two packages, removing the old one may have taken it.
        found = installed_in([self._site])
        ours = {n: v for n, v in versions.items() if n in found and found[n].version == v}
        if left := {n: v for n, v in ours.items() if not _is_whole(found[n])}:
            install(self._folder, left)


def _is_whole(installed: Installed) -> bool:
    """Whether it has all its files. An installer lists INSTALLER among them as its last step."""
    names = [name for name in installed.file_names if not name.endswith(".pyc")]
    is_recorded = f"{installed.info.name}/INSTALLER" in names
    return is_recorded and all((installed.info.parent / name).exists() for name in names)
