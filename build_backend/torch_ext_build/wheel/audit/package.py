"""The package around a binary, and the libraries that its Python code may load first."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...elf.reader import ElfError, SharedObject
from ...elf.symbols import TORCH_LIBRARY
from ...spec.facts import Torch
from ..files import folder_binaries
from ..merged import with_builds_for

_LOADS_LIBRARIES = re.compile(rb"CDLL|LoadLibrary|load_library|RTLD_GLOBAL")


class Libraries:
    """Shared objects, to be searched by their names or their symbols."""

    def __init__(self, files: Iterable[tuple[str, Path]]) -> None:
        self._files = [(os.path.basename(name), path) for name, path in files]

    def named(self, name: str) -> Path | None:
        """Return the library with this file name or SONAME, which may differ in version suffix."""
        stem = name.partition(".so")[0]
        for file, path in self._files:
            with contextlib.suppress(ElfError):
                if file.startswith(stem) and name in (file, SharedObject(path).soname):
                    return path
        return None

    def defining(self, symbols: set[str]) -> dict[Path, set[str]]:
        """Return the files that define some of the symbols, each with those."""
        found, left = {}, set(symbols)
        for _, path in self._files:
            with contextlib.suppress(ElfError):
                library = SharedObject(path)
                if any(map(library.may_name, sorted(left)[:20])) and left & library.defined:
                    found[path] = left & library.defined
                    left -= library.defined
            if not left:
                break
        return found


@dataclass
class Package:
    """The wheel, or the importable package, that a binary is part of."""

    torch: Torch
    root: Path
    is_wheel: bool = False
    is_shared: bool = False  # a folder such as site-packages, whose subfolders are others'
    not_installed: Sequence[str] = field(default=())  # among a wheel's requirements

    @cached_property
    def libraries(self) -> Libraries:
        beside = {path.name: path for path in self.root.glob("*.so*")}
        files = beside if self.is_shared else folder_binaries(self.root)
        return Libraries(with_builds_for(self.torch, files).items())

    def links_torch(self, binary: Path) -> bool:
        """Whether a binary needs torch, if only through the package's other libraries."""
        paths = [binary]
        for path in paths:  # grows as it goes
            with contextlib.suppress(ElfError):
                needed = SharedObject(path).needed
                if any(map(TORCH_LIBRARY.fullmatch, needed)):
                    return True
                paths += set(filter(None, map(self.libraries.named, needed))) - set(paths)
        return False

    @property
    def loads_libraries(self) -> bool:
        """Whether its Python code opens libraries itself, as some do in place of a RUNPATH."""
        return bool(_LOADS_LIBRARIES.search(self._code))

    def loads(self, library: str) -> bool:
        """Whether that code also names this library, with or without its version."""
        stem = library.partition(".so")[0].rstrip("0123456789")
        return self.loads_libraries and os.fsencode(stem) in self._code

    @cached_property
    def _code(self) -> bytes:
        texts = []
        for path in self.root.glob("*.py" if self.is_shared else "**/*.py"):
            with contextlib.suppress(OSError):
                texts.append(path.read_bytes())
        return b"".join(texts)


def package_folder(binary: Path) -> Path | None:
    """Return the outermost package that a binary lies in."""
    packages = (each for each in binary.absolute().parents[:6] if (each / "__init__.py").exists())
    return min(packages, key=lambda folder: len(folder.parts), default=None)
