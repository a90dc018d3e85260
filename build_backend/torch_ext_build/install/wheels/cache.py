"""The cache of wheels. An entry appears by a rename, and is checked when it is read."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import digest_of, file_digest, make_folder_once, mark_used
from ..._util.log import warn
from .inputs import Inputs

_INDEX = "entry.json"


@dataclass(frozen=True)
class Entry:
    """One cached wheel, with the digests of its inputs."""

    file: Path
    sha256: str
    inputs: Mapping[str, str]

    def copy_to(self, folder: Path) -> Path | None:
        """Copy the file into `folder`, and return the copy.

        Return None if the entry has just been pruned, or if it is damaged, in which case it is
        removed.
        """
        copy = folder / self.file.name
        try:
            source = self.file.open("rb")
        except OSError:
            return None
        with source, copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        if file_digest(copy) != self.sha256:
            warn(f"{self.file} is damaged, and is left out")
            copy.unlink()
            self.remove()
            return None
        mark_used(self.file.parent)
        return copy

    def remove(self) -> None:
        shutil.rmtree(self.file.parent, ignore_errors=True)


@dataclass(frozen=True)
class Slot:
    """The entries of one package and version."""

    folder: Path

    def look_up(self, inputs: Inputs, optional: Collection[str]) -> Entry | list[str]:
        """Return the entry with these inputs, or else the labels in which the nearest differs."""
        nearest: list[str] = []
        for entry in self._entries():
            if not (differences := inputs.differences(entry.inputs, optional)):
                return entry
            nearest = min(nearest or differences, differences, key=len)
        return nearest

    def clear(self) -> None:
        for entry in self._entries():
            entry.remove()

    def _entries(self) -> Iterator[Entry]:
        for index in sorted(self.folder.glob(f"[!.]*/{_INDEX}")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                found = json.loads(index.read_bytes())
                file = index.with_name(found["file"])
                yield Entry(file, found["sha256"], dict(found["inputs"]))

    def add(self, file: Path, inputs: Mapping[str, str]) -> None:
        """Store a copy of the file. A cache that is full or read-only costs only a warning."""
        index = {"file": file.name, "sha256": file_digest(file), "inputs": inputs}

        def fill(new: Path) -> None:
            shutil.copyfile(file, new / file.name)
            (new / _INDEX).write_text(json.dumps(index), encoding="utf-8")

        folder = self.folder / digest_of(index)
        shutil.rmtree(folder, ignore_errors=True)  # an existing copy must be damaged
        try:
            make_folder_once(folder, fill)
        except (OSError, BuildError) as error:
            warn(f"{file.name} was not kept in the cache: {error}")
