"""Downloads published wheels, and rejects those that do not fit this torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ..._util.log import warn
from ...builder.setup_py import BUILD_OPTION
from ...spec.settings import Settings
from ...wheel.audit.providers import MEDIA, system_package_with
from ..outcome import FAILED, PUBLISHED, Outcome, only_with
from ..resolve.candidate import Candidate
from ..resolve.resolution import Resolution
from ..workspace import Workspace
from . import checks

_SYSTEM_LIBRARY = re.compile(r"lib(?!cu|torch|c10)\S+\.so")


@dataclass
class PublishedWheels:
    """The published wheels of one command.

    A rejected one is reported to the resolution, so that pip looks for an sdist.
    """

    workspace: Workspace
    resolution: Resolution
    dry_run: bool
    unloaded: set[Candidate] = field(default_factory=set)  # to load after their dependencies

    def fetch(self, candidates: Sequence[Candidate]) -> dict[Candidate, Outcome]:
        """Download and audit wheels. A dry run fetches only those that may use torch."""
        files: dict[str, Path] = {}
        if needed := [each for each in candidates if not self.dry_run or self._may_use_torch(each)]:
            with self.workspace.progress.task("pip", "downloading", is_brief=True):
                fetched = self.resolution.pip.download(self._lines(needed))
            files = {parse_wheel_filename(file.name)[0]: file for file in fetched}
        outcomes = {}
        for each in candidates:
            outcomes[each] = outcome = each.outcome(PUBLISHED, "a published wheel")
            outcome.is_minor = not (each.is_requested or each.is_direct)
            outcome.wheel = files.get(each.name)
            if outcome.wheel:
                self._audit(each, outcome, outcome.wheel)
        return outcomes

    def _may_use_torch(self, candidate: Candidate) -> bool:
        is_likely = candidate.is_requested or "torch" in candidate.dependencies
        return candidate.name in self.workspace.extensions or (is_likely and not candidate.is_pure)

    def _lines(self, candidates: Sequence[Candidate]) -> list[str]:
        """Return requirement lines for exactly the files that pip has chosen."""
        lines = []
        has_hashes = all(each.sha256 for each in candidates)  # pip wants all or none
        for each in candidates:
            url = self.resolution.url_of(each)
            line = url if each.is_direct else f"{each.name}=={each.version}"
            lines.append(f"{line} --hash=sha256:{each.sha256}" if has_hashes else line)
        return lines

    def _audit(self, candidate: Candidate, outcome: Outcome, wheel: Path) -> None:
        """Audit a downloaded wheel, and then reject it, stage it, or queue it for a trial load."""
        workspace, listed = self.workspace, self.workspace.packages.get(candidate.name)
        uses_torch, problem = checks.inspect_published(workspace, wheel, candidate.version)
        if listed and listed.source and not uses_torch and not candidate.is_direct:
            self.resolution.reject(candidate.name, "the published wheel does not use torch")
            return
        if workspace.patches_of(candidate.name):
            outcome.result = FAILED
            outcome.reason = (
                "it has patches, which a wheel cannot get. Name its sdist or repository."
            )
            return
        kernels, wanted = checks.kernels_in(wheel), str(workspace.kernels_of(candidate.name) or "")
        if kernels != wanted and (wanted or not candidate.is_direct):
            has = f"has only the kernels {kernels}" if kernels else "has all kernels"
            outcome.result = FAILED
            outcome.reason = f"the wheel {has}, and not {wanted}. Name its sdist or repository."
            if not candidate.is_direct:
                self.resolution.reject(candidate.name, f"the published wheel {has}")
            return
        if uses_torch and not candidate.is_direct and (ignored := self._would_ignore(candidate)):
            self.resolution.reject(candidate.name, f"the published wheel would ignore {ignored}")
            return
        if uses_torch:
            outcome.reason, outcome.is_minor = "a published wheel that fits this torch", False
            outcome.reason += only_with(kernels)
        if problem:
            self._reject(candidate, outcome, problem)
        elif uses_torch and not self.dry_run:
            self.unloaded.add(candidate)
        elif not self.dry_run:
            checks.stage(workspace, wheel)

    def _would_ignore(self, candidate: Candidate) -> str | None:
        """Return what the user asks of this package that only a build can give."""
        workspace = self.workspace
        if candidate.is_requested and workspace.rebuilds:
            return "--rebuild"
        if candidate.is_requested and BUILD_OPTION in workspace.config:
            return BUILD_OPTION
        return "your package settings" if any(workspace.declared_by_user(candidate.name)) else None

    def load(self, candidate: Candidate, outcome: Outcome) -> None:
        """Trial-load a wheel, and then stage it or reject it."""
        workspace = self.workspace
        assert outcome.wheel is not None
        self.unloaded.remove(candidate)
        settings = replace(workspace.request.settings, cuda=Settings().cuda)  # nothing is compiled
        request = replace(workspace.request, settings=settings, environ=workspace.staged_environ)
        request = replace(request, known_torch=workspace.imported_torch)
        with workspace.progress.task(candidate.name, "loading", is_brief=True):
            spec = request.spec(request.plan())
            failure = checks.load_failure(workspace, outcome.wheel, spec, is_published=True)
        lacks = failure[1].lacks if failure else ""
        if failure and not _SYSTEM_LIBRARY.match(lacks):
            self._reject(candidate, outcome, failure[0])
            return
        if failure and not MEDIA.match(lacks):  # No rebuild brings it.
            package = system_package_with(lacks) or "the package that has it"
            outcome.result = FAILED
            outcome.reason = f"{failure[0]}. Install {package} first, or pass -C torch.audit=warn."
            return
        if failure:  # Packages work without their media back ends.
            warn(f"{candidate.name}: {failure[0]}")
        if checks.is_of_unknown_torch(outcome.wheel):
            warn(
                f"the published wheel of {candidate.name} loads, but does not name the torch that "
                "it is for. To build it, install it by name with --rebuild"
            )
        checks.stage(workspace, outcome.wheel)

    def _reject(self, candidate: Candidate, outcome: Outcome, problem: str) -> None:
        if self.workspace.request.settings.audit.value == "warn":
            warn(f"the wheel of {candidate.name} does not fit: {problem}")
            outcome.reason = "a published wheel that does not fit"
            return
        outcome.result = FAILED
        outcome.reason = f"the wheel does not fit ({problem}). Name its sdist or its repository."
        if not candidate.is_direct:
            self.resolution.reject(candidate.name, f"the published wheel does not fit ({problem})")
