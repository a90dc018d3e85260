"""Runs the guard just before one of this package's compiled modules is loaded.

torch-ext-build copies this file into wheels, and ends the copy with a call that installs it. torch
is not imported until a module loads, as the package may have to set it up first.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


class _Loader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        # An editable's folder may since have been built for another torch, with another stamp.
        is_beside = spec.parent and os.path.exists(f"{os.path.dirname(self.path)}/_torch_guard.py")
        importlib.import_module("._torch_guard", spec.parent if is_beside else __package__)
        return super().create_module(spec)


class _Finder:
    """Guards the modules whose paths, up to their suffixes, end in one of `stems`."""

    def __init__(self, stems: list[str]) -> None:
        self._stems = tuple(f"/{stem}" for stem in stems)
        self._names = {stem.rpartition("/")[2] for stem in stems}

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in later)), None)
        paths = (spec.origin, os.path.realpath(spec.origin)) if spec and spec.origin else ()
        is_ours = any(f"{os.path.dirname(path)}/{last}".endswith(self._stems) for path in paths)
        if spec and is_ours and isinstance(spec.loader, ExtensionFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _install(names: list[str]) -> None:
    folder = os.path.basename(os.path.dirname(__file__))
    sys.meta_path.insert(0, _Finder([f"{folder}/{name}" for name in names]))


def _install_for_editable(stems: list[str]) -> None:
    """Guard these very files, and no other copy. A relative stem starts from site-packages."""
    site = os.path.dirname(os.path.dirname(__file__))
    sys.meta_path.insert(0, _Finder([os.path.join(site, stem).lstrip("/") for stem in stems]))
