"""Chooses the torch to build for: the target's, or the one that the installer is about to add."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from .._util.errors import BuildError, pip_install
from ..spec.facts import Target, Torch
from ..spec.pyproject import Project
from ..spec.settings import Settings
from .frontend import Frontend
from .installers import installer_for
from .installers.base import Installer
from .isolation import is_isolated
from .pins import InstalledTorch, Pin, merge
from .replacement import ReplacementCheck
from .target import find_target, own_interpreter
from .torch import installed_version

OLDEST_TORCH = (2, 4)


@dataclass(frozen=True)
class TorchLocator:
    """Finds the target and its torch for one project."""

    project: Project
    settings: Settings
    frontend: Frontend
    environ: Mapping[str, str]
    any_python: bool = False  # true where nothing is compiled by this interpreter

    @cached_property
    def target(self) -> Target:
        return find_target(
            self.settings.python, self.frontend, self.environ, any_python=self.any_python
        )

    @cached_property
    def _installer(self) -> Installer:
        return installer_for(self.frontend)

    @property
    def _wanted(self) -> Sequence[Pin]:
        """The torch that the command will leave installed. A lock file may allow several."""
        pins = self._installer.pins
        return pins.locked or [merge(pins.limits(self.project.torch_requirements))]

    @cached_property
    def _targets_torch(self) -> Path | None:
        """The folder of the target's torch, or None if it has none or a sync is replacing it.

        In both cases an isolated build gets the new torch as a build requirement.
        """
        root = self.target.interpreter.torch_dir
        if not root or self.settings.python or not is_isolated():
            return root
        torch, pins = InstalledTorch.at(root), self._installer.pins
        if pins.locked:
            # poetry and pdm may be unpacking torch in another thread.
            stays = torch.complete and any(pin.accepts(torch) for pin in pins.locked)
        else:
            stays = not self._installer.syncs or merge(pins.named).accepts(torch)
        return root if stays else None

    def missing_torch(self) -> list[str]:
        """Return the build requirement for torch, or nothing if the target's torch stays."""
        if self._targets_torch or self.settings.python:
            return []
        python = self.target.interpreter.executable
        if len(self._wanted) > 1:
            raise BuildError(
                f"the lock file has {' and '.join(map(str, self._wanted))} for this machine, and "
                f"{python} has none of them. First install the one you want into it."
            )
        return [self._installer.build_requirement(self._wanted[0], python)]

    def locate_torch(self) -> tuple[Target, Path]:
        """Return the target and the folder of its torch.

        If the target has yet to get its torch, the build environment and its torch stand in.
        """
        target, theirs = self.target, self._targets_torch
        builder = own_interpreter() if is_isolated() else None
        ours = builder.torch_dir if builder else None
        if theirs:
            if ours and installed_version(ours) != installed_version(theirs):
                notice = (
                    f"the build environment has torch {installed_version(ours)}, but the build "
                    f"is for the target's torch {installed_version(theirs)}"
                )
                target = replace(target, notices=(*target.notices, notice))
            return target, theirs
        python = target.interpreter.executable
        if builder and ours and not self.settings.python:
            reason = f"the build environment, as {python} has yet to get this torch"
            return Target(builder, reason, target.notices), ours
        pin = self._wanted[0]
        wanted = "torch" if pin.url and not pin.version else str(pin)
        raise BuildError(
            f"{python} ({target.reason}) has no torch. "
            f"Run: {self._installer.install_command(python, wanted)}"
            "  (or name another interpreter with -C torch.python=PATH)"
            + "".join(f"\n  {notice}" for notice in target.notices)
        )

    def check_version(
        self, target: Target, torch: Torch, declared: Sequence[Requirement] = ()
    ) -> tuple[str, ...]:
        """Refuse a torch that is too old or about to be replaced, and return notices.

        `declared` are the torch requirements in the project's built metadata.
        """
        python = target.interpreter.executable
        if torch.release < OLDEST_TORCH:
            raise BuildError(
                f"{python} has torch {torch.version}, and the oldest supported is 2.4. "
                f"Run: {pip_install('torch>=2.4', python=python)}"
            )
        check = ReplacementCheck(
            self._installer,
            self.project,
            self.target.interpreter.executable,
            torch,
            fetched=torch.root != self._targets_torch,
        )
        return check.run([*self.project.torch_requirements, *declared])
