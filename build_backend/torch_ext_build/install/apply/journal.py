"""Keeps the wheels in the target while pip installs them, so that a later run can finish."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.lock import locked
from ..._util.log import log, warn
from ..sources.installed import Installed, installed_in

_FOLDER, _ENTRY = ".torch-ext-build-unfinished", "journal.json"
_SHARED = "shared"  # holds the files that pip removes with a package, though another has them too
# Gets a folder of wheels, and the names of those to install.
Install = Callable[[Path, Mapping[str, str]], None]


@dataclass(frozen=True)
class _Entry:
    versions: dict[str, str]  # to install, by name
    before: dict[str, str]  # the identities of the builds that they replace
    others: list[str]  # the dist-info folders of all other packages
    stashes: list[str]  # what earlier runs of pip had left
    format: int = 1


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
            self._resume(install)
            before = installed_in([self._site])
            entry = _Entry(
                dict(versions),
                {name: before[name].identity for name in versions.keys() & before.keys()},
                self._others(versions),
                [path.name for path in self._site.glob("~*")],
            )
            for name in _shared_files(before, versions):
                (wheels / _SHARED / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._site / name, wheels / _SHARED / name)
            (wheels / f"{_ENTRY}.new").write_text(json.dumps(asdict(entry)), encoding="utf-8")
            try:
                shutil.move(wheels, self._folder)
            except OSError as error:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise BuildError(f"cannot write to {self._site}: {error}") from None
            (self._folder / f"{_ENTRY}.new").rename(self._folder / _ENTRY)
            try:
                self._install(entry, install)
            except BuildError as error:
                again = "The next `install` or `repair` tries once more to finish this."
                raise BuildError(f"{str(error).rstrip('.')}. {again}") from None
            self._close(entry)

    def resume(self, install: Install) -> None:
        with locked(self._site, log):
            self._resume(install)

    def _resume(self, install: Install) -> None:
        if not self.is_unfinished:
            return shutil.rmtree(self._folder, ignore_errors=True)
        fields = json.loads((self._folder / _ENTRY).read_bytes())
        if fields["format"] != _Entry.format:
            raise BuildError(f"a later torch-ext-build has left {self._folder}. Run that one.")
        entry = _Entry(**fields)
        if entry.others != self._others(entry.versions):
            # What has been installed since may need the old versions.
            warn("the target has changed since then, so only lost packages are installed")
            found = installed_in([self._site])
            lost = (
                name for name in entry.versions if not (name in found and _is_whole(found[name]))
            )
            entry = replace(entry, versions={name: entry.versions[name] for name in lost})
        try:
            self._install(entry, install)
        except BuildError as error:  # One bad wheel must not stop every later command.
            warn(f"that has failed again, so install {', '.join(entry.versions)} anew: {error}")
            self._remove_partial(entry)
        return self._close(entry)

    def _others(self, names: Collection[str]) -> list[str]:
        found = installed_in([self._site]).values()
        return sorted(e.info.name for e in found if e.name not in names and e.info.name[0] != "~")

    def _close(self, entry: _Entry) -> None:
        for copy in filter(Path.is_file, (self._folder / _SHARED).rglob("*")):
            if not (path := self._site / copy.relative_to(self._folder / _SHARED)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                copy.rename(path)
        # pip moves old files to such names, and a killed pip leaves them.
        for path in self._site.glob("~*"):
            if path.name not in entry.stashes:
                shutil.rmtree(path, ignore_errors=True)
        (self._folder / _ENTRY).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _remove_partial(self, entry: _Entry) -> None:
        """Remove the dist-info folders that pip left unfinished, and would refuse to replace."""
        for each in map(Installed, self._site.glob("*.dist-info")):
            is_ours = each.name in entry.versions and each.version in (
                "",
                entry.versions[each.name],
            )
            if is_ours and each.identity != entry.before.get(each.name) and not _is_whole(each):
                shutil.rmtree(each.info)

    def _install(self, entry: _Entry, install: Install) -> None:
        """Install each package, unless it has since been replaced by this build or another."""
        self._remove_partial(entry)
        found, versions = installed_in([self._site]), entry.versions
        done = {n for n in versions.keys() & found if found[n].identity != entry.before.get(n)}
        if left := {name: version for name, version in versions.items() if name not in done}:
            install(self._folder, left)
        # If a file has moved between two packages, removing the old one may have taken it.
        found = installed_in([self._site])
        ours = {n: v for n, v in versions.items() if n in found and found[n].version == v}
        if left := {n: v for n, v in ours.items() if not _is_whole(found[n])}:
            install(self._folder, left)


def _shared_files(installed: Mapping[str, Installed], going: Collection[str]) -> set[str]:
    """Return the files in site-packages that belong both to a package that goes and to another."""
    own = {
        n: installed[p].info.parent
        for p in going
        if p in installed
        for n in installed[p].file_names
    }
    others = (n for p in installed if own and p not in going for n in installed[p].file_names)
    shared = (name for name in others if name in own and not name.startswith(("..", "/")))
    return {name for name in shared if (own[name] / name).is_file() and not name.endswith(".pyc")}


def _is_whole(installed: Installed) -> bool:
    """Whether it has all its files. An installer lists INSTALLER among them as its last step."""
    names = [name for name in installed.file_names if not name.endswith(".pyc")]
    is_recorded = f"{installed.info.name}/INSTALLER" in names
    return is_recorded and all((installed.info.parent / name).exists() for name in names)
