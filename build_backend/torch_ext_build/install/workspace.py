"""What the packages of one command share: the target, its torch, the habits and the cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from ..builder.request import Request
from ..probe.gpus import visible_gpus
from ..probe.torch import library_sizes, probe_torch, read_torch
from ..spec import ConfigSettings
from ..spec.archs import Arch
from ..spec.facts import Interpreter, Torch
from ..spec.packages import Habits
from ..spec.variant import identity
from ..toolkit.cache import cache_folder
from ..wheel.audit.checks import Auditor
from .progress import Progress
from .sources.installed import Installed, Recipe, installed_in
from .sources.source_tree import digest_of

_CUDA_WHEEL = re.compile(r"nvidia-.*-cu\d+")


@dataclass
class Workspace:
    request: Request  # the command's own, with no project
    config: ConfigSettings  # passed to every project's build
    habits: Mapping[str, Habits]
    progress: Progress
    scratch: Path
    isolated: bool
    extensions: set[str]  # the packages that are known to be built for torch
    installs: bool  # false for `wheel`, to which neither dependencies nor earlier builds matter

    def recipe_of(self, name: str) -> Recipe:
        """Return the recipe of the installed build, which a rebuild by `install` repeats."""
        return self.installed[name].recipe if self.installs and name in self.installed else Recipe()

    def extensions_among(self, names: Iterable[str]) -> list[str]:
        """Return the names of known torch extensions, which pip could not build for this torch."""
        return [name for name in names if name in self.extensions]

    @cached_property
    def _location(self) -> tuple[Interpreter, Path]:
        target, root = self.request.locator.locate_torch()
        return target.interpreter, root

    @property
    def python(self) -> Interpreter:
        return self._location[0]

    @cached_property
    def torch(self) -> Torch:
        """The target's torch, read from its files, which is quick."""
        return read_torch(self._location[1])

    @cached_property
    def imported_torch(self) -> Torch:
        return probe_torch(*self._location)

    @cached_property
    def torch_build(self) -> str:
        """A digest of the target's torch. A vendor may build one version in several ways."""
        return digest_of(identity(self.torch), library_sizes(self.torch), self.python.abi)

    @cached_property
    def auditor(self) -> Auditor:
        return Auditor(self.torch)

    @cached_property
    def gpus(self) -> tuple[Arch, ...]:
        return visible_gpus(os.environ)[0] if self.torch.cuda else ()

    @cached_property
    def installed(self) -> dict[str, Installed]:
        return installed_in(self.python)

    @cached_property
    def protected(self) -> dict[str, str]:
        """The versions of what must not change: torch, what it pins, and NVIDIA's libraries."""
        torch = self.installed.get("torch")
        needed = torch.requirements if torch else []
        pinned = {canonicalize_name(r.name) for r in needed if "==" in str(r.specifier)}
        versions = {"torch": (torch and torch.version) or self.torch.version}
        for name, each in self.installed.items():
            is_library = name.startswith("nvidia-") and (
                _CUDA_WHEEL.fullmatch(name) or "\nnvidia/" in "\n" + each.text("RECORD")
            )
            if (is_library or name in pinned) and each.version:
                versions[name] = each.version
        return versions

    @property
    def cache(self) -> Path:
        return cache_folder(self.request.settings)

    @property
    def stage(self) -> Path:
        """The staging folder. Builds and trial loads see its packages ahead of the target's."""
        return self.scratch / "stage/site-packages"

    @property
    def sites(self) -> list[Path]:
        return [path for path in (self.stage, *self.python.sys_path) if "-packages" in path.name]
