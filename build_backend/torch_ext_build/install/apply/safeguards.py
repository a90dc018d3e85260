"""What an installation checks as soon as it can, so that it fails before a long compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from ..resolve.candidate import Candidate
from ..resolve.resolution import Resolution
from ..wheels import checks
from ..wheels.libraries import switch_libraries
from ..workspace import OF_TORCH, Workspace
from .overwrites import refuse_overwriting


@dataclass(frozen=True)
class Safeguards:
    """The checks of one round's candidates, by name. None applies to `wheel`."""

    workspace: Workspace
    resolution: Resolution
    candidates: Mapping[str, Candidate]

    def check_published(self, new: Sequence[Candidate], wheels: Mapping[str, Path]) -> None:
        """Raise for what the new published wheels show already."""
        workspace = self.workspace
        for each in (each for each in new if each.name in wheels and self.resolution.locked):
            declared = checks.fields_of(wheels[each.name]).get_all("Requires-Dist", [])
            self.check_locked(each, workspace.overrides.applied(each.name, each.version, declared))
        self.check_files(wheels)
        switched = workspace.of_torch | set(filter(OF_TORCH.fullmatch, workspace.overrides.own))
        is_real = workspace.resolves and not self.resolution.dry_run
        if is_real and any(each.name in switched for each in new):
            with workspace.progress.task("torch", "trying its new libraries", is_brief=True):
                libraries = {name: wheels[name] for name in sorted(switched & wheels.keys())}
                switch_libraries(workspace, libraries, self.candidates.keys())

    def check_locked(self, candidate: Candidate, requirements: Sequence[Requirement]) -> None:
        if self.workspace.resolves and (locked := self.resolution.locked):
            locked.check(candidate, requirements, self.resolution.wanted.left_out)

    def check_files(self, wheels: Mapping[str, Path]) -> None:
        """Raise if a wheel would overwrite or hide a file of another distribution."""
        if not self.workspace.resolves:
            return
        installed, site = self.workspace.installed, self.workspace.python.install_dir
        sources = (self.candidates[name] for name in wheels if not self.candidates[name].is_wheel)
        packages = {each.name: self.resolution.package_of(each) for each in sources}
        editables = {name: package.root for name, package in packages.items() if package.editable}
        there = installed if self.workspace.installs else sorted(self.workspace.image_packages)
        staying = [installed[name] for name in there if name not in self.candidates]
        assert site is not None
        refuse_overwriting(wheels, editables, staying, site)
