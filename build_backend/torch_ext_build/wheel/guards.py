"""Adds stamps and guards to a wheel, and makes the guard run if the project does not import it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from .._util.log import log
from ..elf.contents import Binaries, module_name
from ..payload import GUARD_NAME, HOOK_NAME, editable_hook_source, guard_source, hook_source
from ..payload.guard import STAMP_NAME
from .archive import UnpackedWheel
from .python_source import with_statement

ADDED = b"  # added by torch-ext-build\n"
_IMPORT_HOOK = b"from . import _torch_hook" + ADDED
_IMPORT_GUARD = b"if __package__: from . import _torch_guard" + ADDED
_IMPORTS_GUARD = re.compile(
    rb"(?m)^[^#\n]*(import[^#\n]*_torch_guard|_torch_guard +import|^ *_torch_guard,)"
)
# Python imports a package in preference to the module of the same name beside it.
SHIM_START = '"""Added by torch-ext-build'
_SHIM = (
    SHIM_START
    + ''': checks torch, and gives way to the module of this name."""

import os

from . import _torch_guard

_path = os.path.join(os.path.dirname(__path__[0]), {file!a})
globals().update(_torch_guard._load_extension(__name__, _path))
'''
)


class GuardWriter:
    """Decides where an unpacked wheel needs guards, and writes them."""

    def __init__(self, wheel: UnpackedWheel, binaries: Binaries, linked: Collection[str]) -> None:
        """`linked` names the files that were linked with torch, even if they use none of it."""
        self._wheel, self._binaries, self._linked = wheel, binaries, linked
        self._covered: dict[PurePosixPath, list[str]] = defaultdict(list)  # by a guard's folder
        self._hooked: dict[PurePosixPath, list[str]] = defaultdict(list)

    @cached_property
    def _sources(self) -> dict[PurePosixPath, bytes]:
        names = (PurePosixPath(name) for name in self._wheel.names if name.endswith(".py"))
        return {name: (self._wheel.root / name).read_bytes() for name in names}

    def _mentioning(self, *words: str) -> list[PurePosixPath]:
        """Return the Python files that hold all of these words."""
        return [
            name
            for name, text in self._sources.items()
            if name.name != GUARD_NAME and all(word.encode() in text for word in words)
        ]

    def is_loaded_by_path(self, name: str) -> bool:
        """Whether Python code may look this binary up, to pass its path to torch or ctypes."""
        stem = module_name(name).rpartition(".")[2]
        is_named = self._mentioning("find_spec", ".origin", stem)
        loads_some = self._mentioning("load_library") or self._mentioning("CDLL")
        return bool(is_named or (loads_some and self._mentioning("find_spec", ".origin")))

    def add(
        self, stamp: Callable[[Sequence[str]], str], *, activate: bool, also_stable: bool
    ) -> None:
        """Write a guard and a stamp into each folder that needs them.

        `stamp` returns the stamp's text for the binaries that one guard covers. With `activate`,
        imports are added that run the guard, unless the project imports it itself. Binaries on the
        stable interface are included only with `also_stable`, when their oldest torch is known for
        sure.
        """
        named = self._mentioning("_torch_guard")
        importers = [name for name in named if _IMPORTS_GUARD.search(self._sources[name])]
        for name in self._binaries.objects:
            folder = PurePosixPath(name).parent
            uses_torch = self._binaries.uses_torch(name) or PurePosixPath(name).name in self._linked
            is_expected = folder / GUARD_NAME in self._wheel or any(
                source.parent == folder for source in importers
            )
            # A folder without __init__.py may be shared with other projects.
            in_package = folder / "__init__.py" in self._wheel or (importers and folder.parts)
            if is_expected or (uses_torch and in_package):
                self._covered[folder].append(name)
            is_stable = also_stable and self._binaries.is_stable([name])
            needs_guard = is_stable or self._binaries.is_tied_to_torch(name)
            if (
                activate
                and not importers
                and needs_guard
                and not self._binaries.is_dependency(name)
            ):
                self._activate(name)
        for folder, names in self._hooked.items():
            modules = [PurePosixPath(name).name.partition(".")[0] for name in names]
            self._wheel.write(folder / HOOK_NAME, hook_source(modules), like=names[0])
            self._add_import(folder / "__init__.py", _IMPORT_HOOK, before_torch=False)
        for folder, names in self._covered.items():
            # Kernels may lie in a neighbour that knows nothing of torch.
            names += [
                name for name in self._binaries.objects if PurePosixPath(name).parent == folder
            ]
            self._wheel.write(folder / GUARD_NAME, guard_source(), like=names[0])
            self._wheel.write(
                folder / STAMP_NAME, stamp(sorted(set(names))).encode(), like=names[0]
            )
        users = set(filter(self._binaries.uses_torch, self._binaries.objects))
        if users.difference(*self._covered.values()):  # `merge` must still learn their torch
            self.stamp_metadata(stamp)

    def stamp_metadata(self, stamp: Callable[[Sequence[str]], str]) -> None:
        """Write a stamp for all the binaries into the dist-info folder."""
        record = f"{self._wheel.dist_info}/RECORD"
        text = stamp(sorted(self._binaries.objects)).encode()
        self._wheel.write(PurePosixPath(record).with_name(STAMP_NAME), text, like=record)

    def _activate(self, name: str) -> None:
        """Make the guard run just before a binary loads, and no earlier.

        A package's own set-up and fallbacks then still work. A module in a package gets an import
        hook, and a module outside any gets a shim package of its name. A library that is loaded by
        path gets an import of the guard in the files that load it.
        """
        path = PurePosixPath(name)
        shim = path.with_name(path.name.partition(".")[0])
        if shim.name == "__init__":
            log(f"{name} gets no guard: no Python code of its package runs before it")
            return
        is_module = self._binaries.is_module(name)
        is_free = shim / "__init__.py" not in self._wheel and shim not in self._wheel
        if is_module and path.parent / "__init__.py" in self._wheel:
            self._hooked[path.parent].append(name)
        elif is_module and is_free and not self.is_loaded_by_path(name):
            self._covered[shim].append(name)
            self._wheel.write(
                shim / "__init__.py", _SHIM.format(file=path.name).encode(), like=name
            )
            return
        by_ctypes = (
            [] if is_module and not self.is_loaded_by_path(name) else self._mentioning("CDLL")
        )
        loaders = self._mentioning("load_library") or by_ctypes
        loaders = [loader for loader in loaders if loader.parent / "__init__.py" in self._wheel]
        for loader in loaders:
            self._add_import(loader, _IMPORT_GUARD, before_torch=True)
            self._covered[loader.parent].append(name)
        if not (loaders or name in self._hooked.get(path.parent, ())):
            log(f"{name} gets no guard: no package of the wheel imports or loads it")

    def _add_import(self, file: PurePosixPath, line: bytes, *, before_torch: bool) -> None:
        """Insert an import line into one of the wheel's Python files, unless it is there."""
        source = (self._wheel.root / file).read_bytes()
        try:
            if line not in source:
                changed = with_statement(source, line, before_torch=before_torch)
                self._wheel.write(file, changed, like=str(file))
        except (SyntaxError, ValueError) as error:
            log(f"{file} gets no guard, as no line can be added to it ({error})")


def stamp_in_place(root: Path, binaries: Binaries, stamp: Callable[[Sequence[str]], str]) -> None:
    """Write a guard and a stamp into each package folder that holds an editable's binaries."""
    for folder in {PurePosixPath(name).parent for name in binaries.objects}:
        # A top-level module gets none: every such project would claim the same file name.
        if any((root / folder / name).exists() for name in ("__init__.py", GUARD_NAME)):
            names = [name for name in binaries.objects if PurePosixPath(name).parent == folder]
            (root / folder / GUARD_NAME).write_bytes(guard_source())
            (root / folder / STAMP_NAME).write_text(stamp(names), encoding="utf-8")


def guard_editable(
    wheel: UnpackedWheel, root: Path, binaries: Binaries, stamp: Callable[[Sequence[str]], str]
) -> None:
    """Make the guard run before an editable's modules in `root`, from a .pth file."""
    place = Path() if root == wheel.root else root.resolve()
    names = [n for n in binaries.objects if binaries.is_module(n) and binaries.is_tied_to_torch(n)]
    package = f"_torch_editable_{str(wheel.dist_info).partition('-')[0].replace('.', '_')}"
    files = {
        f"{package}.pth": f"import {package}\n".encode(),
        f"{package}/__init__.py": editable_hook_source(
            [str((place / n).with_name(Path(n).name.partition(".")[0])) for n in names]
        ),
        f"{package}/{GUARD_NAME}": guard_source(),
        f"{package}/{STAMP_NAME}": stamp(names).encode(),
    }
    for name, data in files.items() if names else ():
        wheel.write(PurePosixPath(name), data, like=f"{wheel.dist_info}/RECORD")
