"""Stops a build if the same install command is about to replace its torch.

Installers build every wheel before they install any, so the wheel would be for the old torch.
"""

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
from ..spec.facts import Torch
from ..spec.pyproject import Project, requirements_among
from .installers.base import DryRunError, Installer
from .pins import InstalledTorch, Pin, merge


@functools.cache
def _dry_run(installer: Installer, requirements: tuple[str, ...], deps: bool) -> Version | None:
    """Return the installer's dry run, cached because a build may check its torch twice."""
    return installer.dry_run(requirements, deps)


@dataclass(frozen=True)
class ReplacementCheck:
    installer: Installer
    project: Project
    python: Path  # the interpreter that is installed into
    torch: Torch
    fetched: bool  # the installer chose this torch for the build

    def run(self, dependencies: Sequence[Requirement]) -> tuple[str, ...]:
        """Raise BuildError if the command will replace this torch, and otherwise return notices."""
        installed = InstalledTorch.at(self.torch.root)
        notices = [
            f"torch {self.torch.version} does not satisfy {pin}"
            for pin in self.installer.pins.limits(dependencies)
            if not pin.accepts(installed)
        ]
        if self.installer.pins.locked:
            if not any(pin.accepts(installed) for pin in self.installer.pins.locked):
                self._raise(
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
        """Raise if the command's requirements or options make the installer choose another torch.

        A direct requirement that this torch fails is enough. An unmet constraint, or an option such
        as --upgrade, may change nothing, so those are settled by a dry run.
        """
        limits = self.installer.pins.limits(dependencies)
        wanted = merge(limits)
        unmet = [pin for pin in limits if not pin.accepts(installed)]
        needed = bool(dependencies or self.installer.pins.named)
        if unmet and needed:
            self._raise(f"this install needs {unmet[0]}", wanted)
        reinstall_option = None if self.fetched or wanted.url else self.installer.reinstall_option
        if not (unmet or reinstall_option):
            return
        chosen = self._chosen_torch(installed, wanted if needed else None)
        if chosen is None or chosen in installed.versions:
            return
        if unmet:
            self._raise(f"this install needs {unmet[0]}", wanted)
        # An upgrade keeps a torch that is newer than the index's, such as a nightly.
        if reinstall_option != "--upgrade" or all(
            chosen > version for version in installed.versions[-1:]
        ):
            pin = Pin(version=chosen)
            self._raise(f"with {reinstall_option}, {self.installer.name} chooses {pin}", pin)

    def _chosen_torch(self, installed: InstalledTorch, wanted: Pin | None) -> Version | None:
        """Return the torch that the installer would install, if any.

        A dry run for torch alone is cheap, and comes first. The other requirements are added only
        if they could change the result, by holding torch back or by bringing it in.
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
        """Return the requirements, besides torch and the project, that need no build to resolve."""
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

    def _raise(self, cause: str, pin: Pin) -> NoReturn:
        """Raise the error for a torch that will be replaced, with the command that avoids that."""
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
