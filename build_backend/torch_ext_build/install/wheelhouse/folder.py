"""One target's folder. It has its own name only while it is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import make_output_folder, read_text
from ...spec.pyproject import load_toml
from ...spec.settings import TABLE

REQUIREMENTS, LOCK = "requirements.txt", "pylock.toml"
_INCOMPLETE = "incomplete-"


@dataclass(frozen=True)
class Folder:
    """A folder, and the steps that replace its wheels. A run may be killed after any of them.

    Meanwhile it and its two lists are named incomplete-NAME. Files that are not ours stay.
    """

    path: Path

    @property
    def unfinished(self) -> Path:
        return self.path.with_name(_INCOMPLETE + self.path.name)

    @property
    def new_wheels(self) -> Path:
        return self.unfinished / f"{_INCOMPLETE}wheels"

    def withdraw(self) -> None:
        """Take the folder's name and lists away, so that nothing installs from it."""
        if os.path.lexists(self.path):
            if os.path.lexists(self.unfinished):
                raise BuildError(f"both {self.path} and {self.unfinished} exist. Remove one.")
            if any(self.path.iterdir()) and not self._is_ours(self.path / LOCK):
                raise BuildError(
                    f"{self.path} has no {LOCK} of ours, so it is not replaced. Remove it, or name "
                    "another folder with -o."
                )
            self.path.rename(self.unfinished)
        for name in (REQUIREMENTS, LOCK):
            with contextlib.suppress(FileNotFoundError):
                (self.unfinished / name).replace(self.unfinished / (_INCOMPLETE + name))
        shutil.rmtree(self.new_wheels, ignore_errors=True)
        make_output_folder(self.new_wheels)

    def publish(self, requirements: str, lock: str) -> None:
        """Put the new wheels in place of the old ones, and give the folder its name."""
        folder = self.unfinished
        for name in self._wheels_in(folder / (_INCOMPLETE + LOCK)):
            (folder / name).unlink(missing_ok=True)
        for name, text in ((LOCK, lock), (REQUIREMENTS, requirements)):
            (self.new_wheels / name).write_text(text, encoding="utf-8", errors="replace")
            (self.new_wheels / name).replace(folder / (_INCOMPLETE + name))
        for wheel in self.new_wheels.iterdir():
            wheel.replace(folder / wheel.name)
        self.new_wheels.rmdir()
        for name in (LOCK, REQUIREMENTS):
            (folder / (_INCOMPLETE + name)).replace(folder / name)
        folder.rename(self.path)

    @staticmethod
    def _is_ours(lock: Path) -> bool:
        return load_toml(read_text(lock), lock).get("created-by") == TABLE

    @staticmethod
    def _wheels_in(lock: Path) -> Iterable[str]:
        packages = load_toml(read_text(lock), lock).get("packages", [])
        return [Path(w.get("path", "-")).name for p in packages for w in p.get("wheels", [])]
