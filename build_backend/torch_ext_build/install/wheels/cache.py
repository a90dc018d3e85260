"""The cache of wheels and metadata. An entry appears by a rename, and is checked when read."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import locked, make_folder_once
from ..._util.log import log
from ..sources.source_tree import digest_of, file_digest
from .inputs import Inputs

_INDEX = "entry.json"


@dataclass(frozen=True)
class Entry:
    """One cached file, with the inputs that its build has read."""

    file: Path
    sha256: str
    inputs: Inputs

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
            log(f"warning: {self.file} is damaged, and is left out")
            copy.unlink()
            self.remove()
            return None
        with contextlib.suppress(OSError):
            os.utime(self.file.parent)  # for `cache prune`
        return copy

    def remove(self) -> None:
        shutil.rmtree(self.file.parent, ignore_errors=True)


@dataclass(frozen=True)
class Slot:
    """The entries under one cache key. They differ in the inputs that their builds have read."""

    folder: Path

    def entries(self) -> Iterator[Entry]:
        for index in sorted(self.folder.glob(f"[!.]*/{_INDEX}")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                found = json.loads(index.read_bytes())
                file = index.with_name(found["file"])
                yield Entry(file, found["sha256"], Inputs(**found["inputs"]))

    def add(self, file: Path, inputs: Inputs) -> None:
        """Store a copy of the file. A cache that is full or read-only costs only a warning."""
        index = {"file": file.name, "sha256": file_digest(file), "inputs": asdict(inputs)}

        def fill(new: Path) -> None:
            shutil.copyfile(file, new / file.name)
            (new / _INDEX).write_text(json.dumps(index), encoding="utf-8")

        folder = self.folder / digest_of(index)
        shutil.rmtree(folder, ignore_errors=True)  # an existing copy must be damaged
        try:
            make_folder_once(folder, fill)
        except (OSError, BuildError) as error:
            log(f"warning: {file.name} was not kept in the cache: {error}")

    @contextlib.contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Keep other processes from building the same wheel meanwhile."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder, seconds):
            yield
