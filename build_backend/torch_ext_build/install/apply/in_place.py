"""Keeps the modules in an editable's folder, in case the command does not get to install it."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from ...payload.guard import STAMP_NAME
from ...wheel.files import folder_binaries


class ModuleBackup:
    """A copy of the modules that are in use, which an editable build overwrites."""

    def __init__(self, root: Path, scratch: Path) -> None:
        self.root, folder = root, Path(tempfile.mkdtemp(dir=scratch))
        self._copies = {path: folder / str(n) for n, path in enumerate(self._files())}
        for path, copy in self._copies.items():
            shutil.copy2(path, copy)

    def _files(self) -> set[Path]:
        modules = set(folder_binaries(self.root, importable_only=True).values())
        stamps = {module.with_name(STAMP_NAME) for module in modules}
        return {path for path in modules | stamps if path.is_file() and not path.is_symlink()}

    def restore(self) -> None:
        """Put them back. A running process keeps the file that it has mapped."""
        for path in self._files() - self._copies.keys() if self._copies else ():
            path.unlink()
        for path, copy in self._copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy2(copy, f"{path}.restored")).replace(path)
