"""Lets an isolated build import the target's torch, and patch modules as they are imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_TORCH_PACKAGES = ("torch", "torchgen", "functorch")
_PLUG_IN_GROUPS = ("distutils.", "setuptools.", "egg_info.")


class _TorchFinder:
    """Finds the target's torch, even where the build requirements have brought another."""

    def __init__(self, folder: str) -> None:
        self._path = [folder]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._path) if name in _TORCH_PACKAGES else None

    def find_distributions(self, context: Any = None) -> Any:
        if getattr(context, "name", None) != "torch":
            return ()
        from importlib import metadata

        search = metadata.DistributionFinder.Context(name="torch", path=self._path)
        return metadata.MetadataPathFinder().find_distributions(search)


class _AfterImport:
    """A finder that patches one module right after it has been executed."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with a module once it is imported, or now if it already is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, patch))


def expose_target(folders: Sequence[str], torch_parent: str) -> None:
    """Make the target's packages importable: torch first, and the rest after the build's own."""
    sys.meta_path.insert(0, _TorchFinder(torch_parent))
    borrowed = [folder for folder in folders if folder not in sys.path]
    sys.path += borrowed
    if borrowed:
        after_import("importlib.metadata", lambda metadata: _hide_plug_ins(metadata, borrowed))


def _hide_plug_ins(metadata: Any, folders: Sequence[str]) -> None:
    """Hide the target's setuptools plug-ins from the build, whose setuptools may not suit them."""
    original = metadata.Distribution.entry_points.fget

    def entry_points(distribution: Any) -> Any:
        points = original(distribution)
        if str(distribution.locate_file("")) not in folders:
            return points
        return type(points)(p for p in points if not p.group.startswith(_PLUG_IN_GROUPS))

    metadata.PathDistribution.entry_points = property(entry_points)
