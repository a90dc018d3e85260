"""Finds how a wheel's Python files load its binaries, and makes them import the loader first."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from ..._util.errors import BuildError
from ...payload.guard import STAMP_NAME
from ..guards import ADDED, SHIM_START
from ..python_source import with_statement
from .builds import DATA, Build

_OPENERS = (b"load_library", b"CDLL", b"LoadLibrary", b"PyDLL", b"spec_from_file_location")


@dataclass
class PythonFiles:
    builds: Collection[Build]

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        files = {name: path for build in self.builds for name, path in build.files.items()}
        names = (name for name in files if name.endswith(".py") and not name.startswith(DATA))
        return {name: files[name].read_bytes() for name in names}

    @cached_property
    def shims(self) -> set[str]:
        """The shim packages that stand before top-level modules. Their guards import the loader."""
        return {
            name for name, text in self._sources.items() if text.startswith(SHIM_START.encode())
        }

    @cached_property
    def openers(self) -> list[str]:
        """The files that open binaries by their paths."""
        return [name for name, text in self._sources.items() if any(w in text for w in _OPENERS)]

    @cached_property
    def _has_compiled_init(self) -> bool:
        files = (posixpath.basename(name) for build in self.builds for name in build.files)
        return any(re.fullmatch(r"__init__\..*so", file) for file in files)

    def check_mergeable(self, partial: Iterable[str]) -> None:
        """Raise BuildError for Python code that placeholders would break.

        `partial` are the binaries that only some builds have.
        """
        for name, text in self._sources.items():
            if STAMP_NAME.encode() in text and b"._stamp()" not in text:
                raise BuildError(f"cannot serve {name}: it reads {STAMP_NAME}, which is not kept.")
            if b"cffi" in text and b".dlopen(" in text:
                raise BuildError(f"cannot serve {name}: what cffi opens is not redirected.")
        by_listing = [name for name in self.openers if b"find_spec" not in self._sources[name]]
        for binary in sorted(partial):
            for name in by_listing:
                raise BuildError(
                    f"cannot serve {binary}: only some builds have it, and {name} may look for "
                    "its file, which every build would find. Merge only builds that all have it."
                )

    def entry_points(self, binaries: Iterable[str]) -> set[str]:
        """Return the files that must import the loader, so that it runs before any binary opens."""
        packages = filter(None, map(self._outermost_package, binaries))
        return {*packages, *(self._outermost_package(name) or name for name in self.openers)}

    def needs_startup_hook(self, binary: str) -> bool:
        """Whether a binary can be reached before any of the wheel's own Python code has run."""
        if self._has_compiled_init:
            return True  # Python prefers it to the __init__.py that would run the loader
        has_shim = f"{binary.partition('.')[0]}/__init__.py" in self.shims
        # A binary outside this wheel's packages is opened by some other distribution.
        return not (self._outermost_package(binary) or (has_shim and not posixpath.dirname(binary)))

    def _outermost_package(self, name: str) -> str | None:
        files = (f"{folder}/__init__.py" for folder in reversed(PurePosixPath(name).parents[:-1]))
        return next((file for file in files if file in self._sources), None)


def with_loader_import(name: str, source: bytes, loader: str) -> bytes:
    """Return a Python file with the import of the loader as its first statement."""
    line = f"import {loader}".encode() + ADDED
    try:
        return source if line in source else with_statement(source, line)
    except (SyntaxError, ValueError) as error:
        raise BuildError(f"cannot serve {name}: no line can be added to it ({error}).") from None
