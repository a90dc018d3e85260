"""Rewrites the RUNPATH of a wheel's binaries to be valid wherever the wheel is installed.

The launcher cannot do this alone. Only the wheel shows how deep a binary lies. And CMake writes its
own RUNPATH when it installs, and fails if the linked one has been changed.
"""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from .._util.log import warn
from ..elf.contents import Binaries, libraries_of
from ..elf.editor import rewrite_runpath
from ..launcher.rewrite.libraries import SITE_PLACEHOLDER
from ..probe.isolation import is_build_environment
from ..spec.flags import site_dirs
from ..spec.plan import Plan

_ANY_SITE = re.compile(r".*/(site|dist)-packages(?=/|$)")
# Entries that torch's CMake files add when MKL is not installed.
_NO_SUCH_FOLDERS = ("/lib/intel64", "/lib/intel64_win", "/lib/win-x64")


class Relocator:
    def __init__(
        self, binaries: Binaries, plan: Plan, temporary: Sequence[Path], link_flags: str
    ) -> None:
        """`link_flags` are the user's LDFLAGS."""
        self._binaries, self._plan, self._temporary = binaries, plan, temporary
        self._link_flags = link_flags

    def relocate(self) -> bool:
        """Rewrite each binary in place, and return whether any has changed."""
        changed = False
        for name, binary in self._binaries.objects.items():
            if name.partition("/")[0].endswith(".data"):
                continue  # it is installed outside site-packages
            entries = [new for entry in binary.runpath for new in self._entries_for(name, entry)]
            entries = list(dict.fromkeys(entries))
            if entries != binary.runpath:
                if rewrite_runpath(binary, entries):
                    changed = True
                else:
                    warn(f"{name} has no room for the RUNPATH {':'.join(entries)}")
        return changed

    def _entries_for(self, name: str, entry: str) -> Iterator[str]:
        """Yield the RUNPATH entries that replace `entry` in the binary `name`.

        The toolkit view gives way to the folders that its links point to. A folder in site-packages
        becomes relative to $ORIGIN. A temporary folder gives way to the wheel's own folders with
        the needed libraries. Anything else stays, unless it is a useless entry from Python or
        torch.
        """
        if not entry.startswith("/"):
            yield entry
            return
        folder, cuda = Path(os.path.normpath(entry)), self._plan.cuda
        needed = self._binaries.objects[name].needed
        held = [library for library in needed if (folder / library).exists()]
        if cuda and folder.is_relative_to(cuda.view):
            # The view exists only on this machine, and a stub must never be loaded.
            links = (folder / library for library in held if folder.name != "stubs")
            for real in (link.readlink().parent for link in links if link.is_symlink()):
                is_ours = cuda.toolkit.is_fetched and real.is_relative_to(cuda.toolkit.root)
                yield from () if is_ours else self._entries_for(name, str(real))
        elif (inner := self._within_site(folder)) is not None:
            yield _from_origin(name, inner)
            if self._needs_absolute_entry(folder, held):
                yield entry
        elif self._is_temporary(folder):
            for other in self._binaries.objects:
                if posixpath.basename(other) in needed:
                    yield _from_origin(name, posixpath.dirname(other))
        elif held or not (entry in _NO_SUCH_FOLDERS or entry in self._python_rpaths):
            yield entry

    def _within_site(self, folder: Path) -> str | None:
        """Return a folder's path under site-packages, or None if it is not in one."""
        named = _ANY_SITE.match(str(folder))
        sites = [
            Path(SITE_PLACEHOLDER),
            *([Path(named[0])] if named else []),
            *site_dirs(self._plan),
        ]
        return next((str(folder.relative_to(s)) for s in sites if folder.is_relative_to(s)), None)

    def _needs_absolute_entry(self, folder: Path, held: Sequence[str]) -> bool:
        """Whether a folder in site-packages must also stay as an absolute path.

        It must if the wheel goes to another site-packages, and torch does not load these libraries.
        """
        home = self._plan.target.interpreter.install_dir
        if (
            not home
            or self._is_temporary(folder)
            or folder.resolve().is_relative_to(home.resolve())
        ):
            return False
        return not set(held) <= self._loaded_by_torch

    @cached_property
    def _loaded_by_torch(self) -> set[str]:
        return libraries_of(self._plan.torch.lib_dir)

    def _is_temporary(self, folder: Path) -> bool:
        is_gone = folder.is_relative_to(tempfile.gettempdir()) and not folder.exists()
        is_ours = any(map(folder.is_relative_to, self._temporary))
        return is_gone or is_ours or is_build_environment(folder)

    @cached_property
    def _python_rpaths(self) -> set[str]:
        """The rpaths with which Python itself was linked, and which setuptools repeats."""
        flags = self._plan.target.interpreter.variables.get("LDSHARED") or ""
        folders = re.findall(r"(?:-R|-rpath)[,=]?(/[^,\s]*)", flags)
        return {folder for folder in folders if folder not in self._link_flags}


def _from_origin(name: str, folder: str) -> str:
    relative = posixpath.relpath(f"/{folder}", f"/{posixpath.dirname(name)}")
    return "$ORIGIN" if relative == "." else f"$ORIGIN/{relative}"
