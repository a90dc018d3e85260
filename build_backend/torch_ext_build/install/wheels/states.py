"""Digests the files and folders outside a source on which its build depends."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path

from ..._util.files import digest_of, file_digest
from ...spec.flags import sites_of
from ..workspace import Workspace

_LARGE = 1 << 20
_MOST_FILES = 100_000  # under one header folder; with more, the wheel is never reused
# In a label, these stand for the target's site-packages and for its venv.
_SITE, _VENV = "<site-packages>", "<venv>"


class FileStates:
    """The digests by label, such as "file /usr/include/zlib.h". Each is taken once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, prefix = workspace, workspace.python.executable.parents[1]
        self.venv = prefix.resolve() if (prefix / "pyvenv.cfg").exists() else None
        sites = sites_of(workspace.python, workspace.torch)
        self._sites = [site.resolve() for site in (workspace.stage, *sites)]
        self._states: dict[str, str] = {}

    def seen(self) -> dict[str, str]:
        """Return all that were asked for, but for the stage's, which its packages settle."""
        stage = str(self._workspace.stage)
        return {
            label: state
            for label, state in self._states.items()
            if not (_SITE in label and os.path.exists(stage + label.partition(_SITE)[2]))
        }

    def of(self, label: str) -> str:
        """Return a digest of the file or folder that a label names."""
        if label not in self._states:
            kind, text = re.split(r" (?=[/<]|venv$)", label, maxsplit=1)
            places = [text.replace(_SITE, str(site)) for site in self._sites]
            path = Path(next(filter(os.path.exists, places), text).replace(_VENV, str(self.venv)))
            if kind == "file":
                self._states[label] = content_of(path)
            elif kind == "link":
                self._states[label] = digest_of(self.portable(os.path.realpath(path)))
            elif text == "venv":
                self._states[label] = digest_of(self.venv)
            elif text.startswith((_SITE, _VENV)):  # where only names are the same in another venv
                self._states[label] = digest_of(self._names_of_no_package(path, kind))
            else:
                self._states[label] = listing_of(path, is_deep=kind == "files in")
        return self._states[label]

    def _names_of_no_package(self, folder: Path, kind: str) -> list[str]:
        owned = {
            os.path.normpath(each.info.parent.resolve() / name)
            for each in self._workspace.installed.values()
            for name in each.file_names
            if name.startswith("../")
        }
        paths = folder.glob("**/*" if kind == "files in" else "*")
        return sorted(
            str(p.relative_to(folder)) for p in paths if p.is_file() and str(p) not in owned
        )

    def site_of(self, path: Path) -> Path | None:
        return next(filter(path.is_relative_to, self._sites), None)

    def portable(self, text: str) -> str:
        """Return a text with the target's folders spelled as they would be for any venv."""
        prefix = self._workspace.python.executable.parents[1]
        names = [(site, _SITE) for site in self._sites]
        for folder, name in [*names, *((v, _VENV) for v in (self.venv, prefix) if self.venv)]:
            text = re.sub(rf"{re.escape(str(folder))}(?![^/:; ])", name, text)
        return text


def content_of(path: Path) -> str:
    try:
        if not path.is_file():
            return "no file"
        status = path.stat()
        mark = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        return _digest_once(path, mark) if status.st_size > _LARGE else file_digest(path)
    except OSError as error:
        return str(error.strerror)


@functools.cache
def _digest_once(path: Path, mark: object) -> str:
    """Return a file's digest. Each package of a stack links the same gigabytes of torch's."""
    return file_digest(path)


def listing_of(path: Path, *, is_deep: bool = False) -> str:
    """Return a digest of the names, sizes and dates of a folder's files, or of one file's."""
    marks: list[object] = []
    for folder, children, files in (
        os.walk(path) if os.path.isdir(path) else [("", [], [str(path)])]
    ):
        for name in sorted(files):
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                marks.append((folder and name, status.st_size, status.st_mtime_ns))
        children.sort()
        marks.append(list(children))
        if not is_deep or len(marks) > _MOST_FILES:
            break
    return digest_of(marks) if len(marks) <= _MOST_FILES else os.urandom(16).hex()
