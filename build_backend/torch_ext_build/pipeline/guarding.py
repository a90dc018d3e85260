"""Adds stamps and guards to a wheel, and makes a project that does not ask for the guard run it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from .._util.log import log
from ..binary.contents import Binaries, module_name
from ..binary.wheel import UnpackedWheel
from ..runtime import GUARD_NAME, guard_source
from ..runtime.guard import STAMP_NAME

_IMPORT = b"from . import _torch_guard  # added by torch-ext-build\n"
# Python imports a package in preference to the module of the same name beside it.
_SHIM = '''"""Added by torch-ext-build: checks torch, and gives way to the module of this name."""

import os

from {package} import _torch_guard

_torch_guard._load_extension(__name__, os.path.join(os.path.dirname(__path__[0]), {file!a}))
'''


class Guarding:
    def __init__(self, wheel: UnpackedWheel, binaries: Binaries) -> None:
        self._wheel, self._binaries = wheel, binaries
        self._served: dict[PurePosixPath, list[str]] = defaultdict(list)  # by a guard's folder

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

    def add(self, stamp: Callable[[Sequence[str]], str], *, activate: bool) -> None:
        """Write the files. `stamp` gives the stamp's text for the binaries that a guard serves."""
        asking = self._mentioning("_torch_guard")
        for name in self._binaries.objects:
            folder = PurePosixPath(name).parent
            uses_torch = self._binaries.uses_torch(name)
            is_expected = folder / GUARD_NAME in self._wheel or any(
                source.parent == folder for source in asking
            )
            # A folder without __init__.py may be shared with other projects.
            in_package = folder / "__init__.py" in self._wheel or (asking and folder.parts)
            if is_expected or (uses_torch and in_package):
                self._served[folder].append(name)
            is_entry = self._binaries.is_tied_to_torch(name) and not self._binaries.is_dependency(
                name
            )
            if activate and is_entry and not asking:
                self._activate(name)
        for folder, names in self._served.items():
            self._wheel.write(folder / GUARD_NAME, guard_source(), like=names[0])
            self._wheel.write(
                folder / STAMP_NAME, stamp(sorted(set(names))).encode(), like=names[0]
            )

    def _activate(self, name: str) -> None:
        """Guard a module alone where that is possible, so that a fallback for it still works."""
        path = PurePosixPath(name)
        shim = path.with_name(path.name.partition(".")[0])
        is_free = shim / "__init__.py" not in self._wheel and shim not in self._wheel
        if self._binaries.is_module(name) and is_free and not self.is_loaded_by_path(name):
            is_beside = name in self._served.get(path.parent, ()) and bool(path.parent.parts)
            if not is_beside:
                self._served[shim].append(name)
            text = _SHIM.format(package=".." if is_beside else ".", file=path.name)
            self._wheel.write(shim / "__init__.py", text.encode(), like=name)
            return
        loaders = [path] if path.parent.parts else self._mentioning(shim.name)
        loaders = loaders or self._mentioning("load_library")
        packages = sorted(set(filter(None, map(self._outermost_package, loaders))))
        for package in packages:
            self._import_guard_in(package / "__init__.py", like=name)
            self._served[package].append(name)
        if not packages:
            log(f"{name} gets no guard: it is no module, and no package of the wheel loads it")

    def _outermost_package(self, path: PurePosixPath) -> PurePosixPath | None:
        folders = (folder for folder in reversed(path.parents) if folder.parts)
        return next((folder for folder in folders if folder / "__init__.py" in self._wheel), None)

    def _import_guard_in(self, init: PurePosixPath, like: str) -> None:
        source = (self._wheel.root / init).read_bytes()
        if _IMPORT in source:
            return
        try:
            self._wheel.write(init, with_first_statement(source, _IMPORT), like=like)
        except (SyntaxError, ValueError) as error:
            log(f"{like} gets no guard: cannot add a line to {init} ({error})")


def with_first_statement(source: bytes, statement: bytes) -> bytes:
    """Insert a line after all that must come first: encoding, docstring and __future__ imports."""
    module = ast.parse(source)
    body = module.body[1:] if ast.get_docstring(module) is not None else module.body
    body = [n for n in body if not (isinstance(n, ast.ImportFrom) and n.module == "__future__")]
    if not body:
        return source + b"\n" + statement
    line = min(node.lineno for node in (body[0], *getattr(body[0], "decorator_list", ())))
    mark = b"\xef\xbb\xbf" if source.startswith(b"\xef\xbb\xbf") else b""
    lines = source.removeprefix(mark).splitlines(keepends=True)
    # The column is not zero where the statement shares a line with the docstring.
    before, rest = lines[line - 1][: body[0].col_offset], lines[line - 1][body[0].col_offset :]
    return b"".join([mark, *lines[: line - 1], before, statement, rest, *lines[line:]])
