"""Lets an isolated setup.py import the target's torch, and nothing of the target hide its tools."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any
from unittest import mock

from ..model.facts import Interpreter

_TORCH_PACKAGES = ("torch", "torchgen", "functorch")


class _TargetFinder:
    """Finds top-level packages in the target. Unlike sys.path, it brings in no plug-ins."""

    def __init__(self, folders: list[str], only: Sequence[str] = ()) -> None:
        self._folders = folders
        self._only = only

    def _serves(self, name: str | None) -> bool:
        return name in self._only if self._only else name is not None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None and self._serves(name):
            return PathFinder.find_spec(name, self._folders)
        return None

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        if not self._serves(name):
            return ()
        search = importlib.metadata.DistributionFinder.Context(name=name, path=self._folders)
        return importlib.metadata.MetadataPathFinder().find_distributions(search)


def import_targets_torch(target: Interpreter) -> None:
    """torch comes from the target. Anything else does only if the build environment lacks it."""
    folders = [str(folder) for folder in target.sys_path]
    if target.torch_dir is not None:
        sys.meta_path.insert(0, _TargetFinder([str(target.torch_dir.parent)], _TORCH_PACKAGES))
    sys.meta_path.append(_TargetFinder(folders))
    # torch searches sys.path for NVIDIA's libraries when they are not installed beside it.
    with mock.patch.object(sys, "path", [*sys.path, *folders]):
        importlib.import_module("torch")
