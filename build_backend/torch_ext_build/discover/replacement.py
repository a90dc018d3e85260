"""Stops a build whose torch the same command is about to replace: installers build first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from .._util.errors import BuildError
from ..config.pyproject import Project, requirements_among
from ..model.facts import Torch
from .installers.base import DryRunError, Installer
from .pins import InstalledTorch, Pin, merge


@functools.cache
def _dry_run(installer: Installer, requirements: tuple[str, ...], deps: bool) -> Version | None:
    """Ask the installer once, though a build may check its torch twice."""
    return installer.dry_run(requirements, deps)


@dataclass(frozen=True)
class ReplacementCheck:
    installer: Installer
    project: Project
    python: Path  # the interpreter that is installed into
    torch: Torch
    fetched: bool  # the installer chose this torch for the build

    def run(self, dependencies: Sequence[Requirement]) -> tuple[str, ...]:
        """Raise if torch will be replaced, and otherwise return notices."""
        installed = InstalledTorch.at(self.torch.root)
        notices = [
            f"torch {self.torch.version} does not satisfy {pin}"
            for pin in self.installer.pins.limits(dependencies)
            if not pin.accepts(installed)
        ]
        if self.installer.pins.locked:
            if not any(pin.accepts(installed) for pin in self.installer.pins.locked):
                self._stop(
                    f"the lock file has {self.installer.pins.locked[0]}",
                    self.installer.pins.locked[0],
                )
        elif self.installer.installs and self.installer.pins.overrides != ():
            try:
                self._check(installed, dependencies if self.installer.with_dependencies else ())
            except DryRunError:
                notices.append(
                    f"this command may replace torch {self.torch.version}, and a dry run of "
                    f"{self.installer.name} did not tell. If it does, build again"
                )
        return tuple(dict.fromkeys(notices))

    def _check(self, installed: InstalledTorch, dependencies: Sequence[Requirement]) -> None:
        limits = self.installer.pins.limits(dependencies)
        wanted = merge(limits)
        unmet = [pin for pin in limits if not pin.accepts(installed)]
        needed = bool(dependencies or self.installer.pins.named)
        if unmet and needed:
            self._stop(f"this install needs {unmet[0]}", wanted)
        reselects = None if self.fetched or wanted.url else self.installer.reselects
        if not (unmet or reselects):
            return
        chosen = self._ask(installed, wanted if needed else None)
        if chosen is None or chosen in installed.versions:
            return
        if unmet:
            self._stop(f"this install needs {unmet[0]}", wanted)
        # An upgrade keeps a torch that is newer than the index's, such as a nightly.
        if reselects != "--upgrade" or all(chosen > version for version in installed.versions[-1:]):
            pin = Pin(version=chosen)
            self._stop(f"with {reselects}, {self.installer.name} chooses {pin}", pin)

    def _ask(self, installed: InstalledTorch, wanted: Pin | None) -> Version | None:
        """Return the torch that the installer would install, if any.

        Torch alone is the cheap question. The other packages may hold it back, or bring it in.
        """
        torch = [wanted.requirement] if wanted else []
        chosen = _dry_run(self.installer, tuple(torch), False) if torch else None
        others = self._other_requirements()
        if not others or (torch and (chosen is None or chosen in installed.versions)):
            return chosen
        try:
            return _dry_run(self.installer, (*torch, *others), True)
        except DryRunError:
            if not torch:
                raise
            return chosen

    def _other_requirements(self) -> list[str]:
        if not self.installer.with_dependencies:
            return []
        texts = [*self.installer.requirements.named, *self.project.dependencies]
        return [
            str(requirement)
            for requirement in requirements_among(texts)
            if canonicalize_name(requirement.name)
            not in ("torch", canonicalize_name(self.project.name))
            and (not requirement.url or requirement.url.partition("#")[0].endswith(".whl"))
        ]

    def _stop(self, cause: str, pin: Pin) -> NoReturn:
        if pin.url:  # never shown, as any part of it may be a credential
            cure = f"First install that torch by itself into {self.python}"
        else:
            # For another build of the installed version, a plain install would do nothing.
            same = pin.version and pin.version.public == self.torch.version.partition("+")[0]
            arguments = ["--force-reinstall", str(pin)] if same else [str(pin)]
            cure = f"First run: {self.installer.install_command(self.python, *arguments)}"
            if "+" in str(pin):
                cure += "  with the index that has this build"
        if self.installer.pins.locked:
            alternative = "or build with isolation and without the torch.python setting"
        elif self.installer.syncs:
            alternative = "or list this torch, and do not reinstall it"
        elif self.installer.pins.named:
            alternative = "or keep this torch: leave torch out of the command, and add --no-deps"
        else:
            alternative = "or keep this torch with --no-deps"
        raise BuildError(
            f"{cause}, so it would replace torch {self.torch.version} right after building for "
            f"it. {cure}  ({alternative})"
        )
