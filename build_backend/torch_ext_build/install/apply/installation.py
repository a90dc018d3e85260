"""Gets a fitting wheel for every missing package, and only then installs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from ..._util.errors import BuildError
from ..._util.log import log
from ..._util.process import signals_deferred
from ...spec.pyproject import marker_holds
from ..outcome import BUILT, FAILED, KEPT, Outcome
from ..resolve.candidate import Candidate, dependency_closure
from ..resolve.freshness import is_built_from
from ..resolve.resolution import Resolution
from ..sources.installed import Receipt
from ..sources.package import Package
from ..wheels import checks
from ..wheels.get_wheel import get_wheel
from ..wheels.metadata import with_undeclared
from ..wheels.published import PublishedWheels
from ..workspace import Workspace

_MOST_ROUNDS = 50


class Installation:
    def __init__(self, workspace: Workspace, resolution: Resolution, dry_run: bool = False) -> None:
        self._workspace, self._resolution, self._dry_run = workspace, resolution, dry_run
        self._published = PublishedWheels(workspace, resolution, dry_run)
        self._candidates: dict[str, Candidate] = {}  # by name, each after what it needs
        self._outcomes: dict[Candidate, Outcome] = {}
        self._receipts: dict[Candidate, Receipt | None] = {}

    def prepare(self) -> list[Outcome]:
        """Resolve, fetch and build until every package has an outcome, and return the outcomes.

        Resolution is repeated if a published wheel is rejected, or a built wheel has new
        requirements. A source whose setup.py could not import a module is retried once more has
        been built.
        """
        resolution = self._resolution
        resolution.prepare()
        for _ in range(_MOST_ROUNDS):
            self._candidates = self._in_order(resolution.resolve())
            done = len(self._outcomes)
            if self._candidates and self._workspace.installs and not (done or self._dry_run):
                self._require_writable_target()
            if not self._get_wheels():
                continue
            # A setup.py may import a package that has only now been built.
            waiting = any("No module named" in each.reason for each in resolution.failures.values())
            if self._dry_run or not waiting or done == len(self._outcomes):
                candidates = self._candidates.values()
                kept = resolution.kept(candidates) if self._workspace.installs else []
                return [
                    *kept,
                    *(self._outcomes[c] for c in candidates),
                    *resolution.failures.values(),
                ]
            resolution.failures.clear()
        raise BuildError("the packages' requirements change with each build. Pin their versions.")

    def _require_writable_target(self) -> None:
        """Fail now, and not after hours of compiling, if pip would refuse to install here.

        It does so for Debian's own Python.
        """
        with self._workspace.progress.task("pip", "checking the target", is_brief=True):
            self._resolution.pip.install(self._workspace.scratch, {}, dry_run=True)

    def _build_requirements(self, candidate: Candidate) -> list[str]:
        return (
            [] if candidate.is_wheel else self._resolution.package_of(candidate).build_requirements
        )

    def _in_order(self, candidates: Sequence[Candidate]) -> dict[str, Candidate]:
        """Return the candidates by name, each after its dependencies.

        In a cycle, build requirements go first and other dependencies give way.
        """
        unvisited, ordered = {each.name: each for each in candidates}, {}

        def visit(name: str, waiting: set[str]) -> None:
            each = unvisited.get(name)
            if each and waiting.isdisjoint(self._build_requirements(each)):
                del unvisited[name]
                for needed in (*self._build_requirements(each), *each.dependencies):
                    visit(needed, {*waiting, name})
                ordered[name] = each

        for candidate in candidates:
            visit(candidate.name, set())
        return ordered

    def _get_wheels(self) -> bool:
        """Fetch, build and load in order. Return False as soon as resolution must be repeated."""
        resolution, candidates = self._resolution, self._candidates.values()
        revision = resolution.revision
        new = [each for each in candidates if each.is_wheel and each not in self._outcomes]
        self._outcomes |= self._published.fetch(new)
        for each in candidates:
            if resolution.revision != revision:
                break
            if each in self._published.unloaded:
                self._published.load(each, self._outcomes[each])
            elif each not in self._outcomes:
                self._outcomes[each] = self._make(each, resolution.package_of(each))
        return resolution.revision == revision

    def _has_failed(self, name: str) -> bool:
        candidate = self._candidates.get(name)
        return candidate in self._outcomes and self._outcomes[candidate].result == FAILED

    def _make(self, candidate: Candidate, package: Package) -> Outcome:
        """Get a source's wheel from the cache or by a build, stage it, and return the outcome."""
        workspace, dry_run = self._workspace, self._dry_run
        if self._is_installed(candidate, package):
            return candidate.outcome(KEPT, "already installed")
        if failed := next(filter(self._has_failed, package.build_requirements), None):
            return candidate.outcome(FAILED, f"its build needs {failed}, which has failed.")
        package.stamp_source = candidate.stamp_source
        provided = [each.name for each in self._receipts]
        fetch = workspace.installs or workspace.isolated
        title = f"{candidate.name} {candidate.version}"
        try:
            with workspace.progress.task(
                title, "looking" if dry_run else "building", is_brief=dry_run
            ) as task:
                neighbours = self._built_dependencies(candidate)
                made = get_wheel(
                    workspace, package, neighbours, provided, dry_run=dry_run, fetch=fetch
                )
                task.outcome = "built" if made.result == BUILT else "from the cache"
        except BuildError as error:
            return replace(candidate.outcome(FAILED, str(error)), log=task.log)
        self._receipts[candidate] = made.receipt
        if made.wheel:
            checks.stage(workspace, made.wheel)
            self._note_requirements(package, made.wheel)
        why = self._why_built(candidate, package) if made.result == BUILT else None
        return replace(candidate.outcome(made.result, why or made.reason), wheel=made.wheel)

    def _why_built(self, candidate: Candidate, package: Package) -> str | None:
        """Return why a published wheel or the installed copy would not do, if there is one."""
        if reason := self._resolution.why_not_reused(candidate.name):
            return reason
        old = self._workspace.installed.get(candidate.name) if self._workspace.installs else None
        if old and old.receipt and old.receipt.source not in ("", package.digest):
            return "the installed one was built from another source"
        return None

    def _is_installed(self, candidate: Candidate, package: Package) -> bool:
        """Whether a fetched source has turned out to be the same as the installed build's."""
        old, resolution = self._workspace.installed.get(candidate.name), self._resolution
        if not (old and old.receipt and self._workspace.installs):
            return False
        if candidate.name in resolution.replaced or old.is_editable != package.editable:
            return False
        given = package.backend_settings.items()
        is_same = old.origin.get("url") == candidate.origin["url"] and all(
            old.receipt.recipe.backend_settings.get(key) == value for key, value in given
        )
        return is_same and is_built_from(self._workspace, old.receipt, package)

    def _built_dependencies(self, candidate: Candidate) -> dict[str, str]:
        """Return the source digests of its dependencies that we build, now or earlier, by name."""
        found = {}
        for name in (
            *self._build_requirements(candidate),
            *(each.name for each in candidate.needs()),
        ):
            new, old = self._candidates.get(name), self._workspace.installed.get(name)
            if new and not new.is_wheel:
                found[name] = self._resolution.package_of(new).digest
            elif not new and old and old.receipt:
                found[name] = old.receipt.source
        return found

    def _note_requirements(self, package: Package, wheel: Path) -> None:
        """Tell the resolution if a wheel has requirements that its source's metadata lacked."""
        expected = package.requirements
        package.note_metadata(with_undeclared(self._workspace, package, checks.metadata_of(wheel)))
        if self._workspace.installs and not package.requirements <= expected:
            self._resolution.wheel_metadata[package.digest] = package.metadata

    def install(self) -> int:
        """Install what has a wheel and needs nothing that has failed. Return how many."""
        folder, versions, ready = self._workspace.scratch / "install", {}, self._installable()
        folder.mkdir()
        for each in (each for each in self._candidates.values() if each.name in ready):
            if wheel := self._outcomes[each].wheel:
                wheel = wheel.replace(folder / wheel.name)
                origin = each.origin if each.is_direct else None
                if not each.is_wheel and self._resolution.package_of(each).editable:
                    origin = {**each.origin, "dir_info": {"editable": True}}
                checks.add_records(wheel, origin, self._receipts.get(each))
                versions[each.name] = str(parse_wheel_filename(wheel.name)[1])
        if versions:
            with (
                self._workspace.progress.task("pip", "installing", is_brief=True),
                signals_deferred(),
            ):
                self._resolution.pip.install(folder, versions)
            self._warn_of_broken_requirements(versions)
        return len(versions)

    def _installable(self) -> set[str]:
        """Return the names to install: requested packages with no failed dependency, and those.

        A requested package whose dependency has failed is marked as failed too.
        """
        candidates, ready = self._candidates, set()
        if not any(map(self._has_failed, candidates)):
            return set(candidates)
        for root in (each for each in candidates.values() if each.is_requested):
            names = dependency_closure(root, candidates)
            failed, outcome = next(filter(self._has_failed, names), None), self._outcomes[root]
            if not failed:
                ready.update(names)
            elif failed != root.name:
                outcome.result, outcome.reason = FAILED, f"it needs {failed}, which has failed."
        return ready

    def _warn_of_broken_requirements(self, versions: Mapping[str, str]) -> None:
        """Warn as pip does of an installed package that needs another version of a new one."""
        staying = (each for each in self._workspace.installed.values() if each.name not in versions)
        for other in staying:
            for needed in other.requirements:
                version = versions.get(canonicalize_name(needed.name))
                applies = marker_holds(str(needed.marker or ""))
                if version and applies and not needed.specifier.contains(version, prereleases=True):
                    log(f"warning: {other.name} needs {needed}, and {version} is now installed")
