"""Runs the guard just before one of this package's compiled modules is loaded.

torch-ext-build copies this file into wheels as `_torch_hook.py`, and ends the copy with a call of
`_install`. torch is not imported until a module loads, as the package may have to set it up first.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType


class _Loader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        importlib.import_module("._torch_guard", __package__)
        return super().create_module(spec)


class _Finder:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = {f"{__package__}.{name}" for name in names}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._names else None
        if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _install(names: Sequence[str]) -> None:
    sys.meta_path.insert(0, _Finder(names))


_install(['_C'])
