"""Gets a fitting wheel for every missing package, and only then installs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ..._util.errors import BuildError
from ..._util.files import scratch_folder
from ..._util.log import log, warn
from ..._util.process import signals_deferred
from ..outcome import BUILT, CACHED, FAILED, KEPT, Outcome, only_with
from ..resolve.candidate import Candidate, dependency_closure
from ..resolve.pip import Pip
from ..resolve.resolution import Resolution
from ..sources.installed import Installed, installed_in, origin_url
from ..sources.package import Package
from ..sources.receipt import Receipt
from ..sources.wanted import Wanted
from ..wheels import checks
from ..wheels.builds import Builds
from ..wheels.published import PublishedWheels
from ..workspace import Workspace
from .in_place import ModuleBackup
from .journal import Journal
from .safeguards import Safeguards

_MOST_ROUNDS = 50


def finish_interrupted(workspace: Workspace, *, dry_run: bool) -> None:
    """Finish an installation that was killed or has failed. Call it before the target is read."""
    if not (journal := _journal(workspace)).is_unfinished:
        return
    if dry_run:
        warn("an earlier installation was interrupted. A real run finishes it first")
        return
    log("finishing an installation that was interrupted")
    task = workspace.progress.task("pip", "installing", is_brief=True)
    with task, signals_deferred(), scratch_folder() as scratch:
        # A copy of the workspace, since what it reads of the target is about to change.
        journal.resume(Pip(replace(workspace, scratch=scratch)).install)


def _journal(workspace: Workspace) -> Journal:
    assert workspace.python.install_dir is not None
    return Journal(workspace.python.install_dir)


class Installation:
    def __init__(
        self,
        workspace: Workspace,
        wanted: Wanted,
        *,
        dry_run: bool = False,
        broken: Collection[str] = (),
    ) -> None:
        """`broken` names the installed packages that `repair` replaces."""
        self._workspace, self._builds, self._dry_run = workspace, Builds(workspace), dry_run
        workspace.repeated.update(broken)
        replaced = dict.fromkeys(broken, "it did not fit")
        resolution = Resolution(
            workspace, wanted, self._builds.read, dry_run, bool(broken), replaced
        )
        self._resolution = resolution
        self._published = PublishedWheels(workspace, resolution, dry_run)
        self._candidates: dict[str, Candidate] = {}  # by name, each after what it needs
        self._outcomes: dict[Candidate, Outcome] = {}
        self._receipts: dict[Candidate, Receipt] = {}
        self._checked: set[Candidate] = set()  # published wheels
        self._backups: dict[Candidate, ModuleBackup] = {}  # of editables that are not installed yet

    @property
    def pip(self) -> Pip:
        return self._resolution.pip

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        with signals_deferred():
            for backup in self._backups.values():
                backup.restore()

    def prepare(self) -> list[Outcome]:
        """Resolve, fetch and build until every package has an outcome, and return the outcomes.

        Resolution is repeated if a published wheel is rejected, or if a built wheel has new
        requirements or outdates an installed package. A source whose setup.py could not import a
        module is retried once more has been built.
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
            waiting = any(each.missing_module for each in resolution.failures.values())
            if self._dry_run or not waiting or done == len(self._outcomes):
                candidates = self._candidates.values()
                for each in candidates:
                    if (old := self._installed(each)) and each.version not in ("", old.version):
                        self._outcomes[each].replaces = old.version
                kept = resolution.kept(candidates) if self._workspace.installs else []
                return [
                    *kept,
                    *(self._outcomes[c] for c in candidates),
                    *resolution.failures.values(),
                ]
            resolution.failures.clear()
        raise BuildError("the packages' requirements change with each build. Pin their versions.")

    def _require_writable_target(self) -> None:
        """Fail now, and not after hours of compiling, if pip could not install here.

        It refuses to for Debian's own Python.
        """
        _journal(self._workspace).require_writable()
        with self._workspace.progress.task("pip", "checking the target", is_brief=True):
            self._resolution.pip.install(self._workspace.scratch, {}, dry_run=True)

    def _build_requirements(self, candidate: Candidate) -> list[str]:
        locked = self._resolution.locked
        if candidate.is_wheel or (locked and candidate.name in locked.unfetched):
            return []
        return self._resolution.package_of(candidate).build_requirements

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
        new = [each for each in candidates if each.is_wheel and each not in self._outcomes]
        self._outcomes |= self._published.fetch(new)
        if not resolution.is_stale and (
            new := [c for c in candidates if c.is_wheel and c not in self._checked]
        ):
            self._safeguards.check_published(new, self._wheels())
            self._checked.update(new)
        for each in candidates:
            if resolution.is_stale:
                break
            if each in self._published.unloaded:
                self._published.load(each, self._outcomes[each])
            elif resolution.locked and each.name in resolution.locked.unfetched:
                why = resolution.why_not_reused(each.name) or resolution.locked.why_built(each.name)
                self._outcomes[each] = each.outcome(BUILT, why)
            elif each not in self._outcomes:
                self._outcomes[each] = self._make(each, resolution.package_of(each))
        if not resolution.is_stale and not all(each.is_wheel for each in candidates):
            self._safeguards.check_files(self._wheels())
        return not resolution.is_stale

    @property
    def _safeguards(self) -> Safeguards:
        return Safeguards(self._workspace, self._resolution, self._candidates)

    def _wheels(self) -> dict[str, Path]:
        known = (self._outcomes.get(each) for each in self._candidates.values())
        return {o.name: o.wheel for o in known if o and o.wheel and o.result != FAILED}

    def _has_failed(self, name: str) -> bool:
        candidate = self._candidates.get(name)
        return candidate in self._outcomes and self._outcomes[candidate].result == FAILED

    def _make(self, candidate: Candidate, package: Package) -> Outcome:
        """Get a source's wheel from the cache or by a build, stage it, and return the outcome."""
        workspace, dry_run = self._workspace, self._dry_run
        if self._is_installed(candidate, package):
            return candidate.outcome(KEPT, "already installed" + only_with(package.kernels))
        if failed := next(filter(self._has_failed, package.build_requirements), None):
            return candidate.outcome(FAILED, f"its build needs {failed}, which has failed.")
        self._safeguards.check_locked(candidate, candidate.requirements)
        if package.editable and not dry_run:
            self._backups[candidate] = ModuleBackup(package.root, workspace.scratch)
        package.stamp_source, package.is_published = candidate.stamp_source, not candidate.is_direct
        title, doing = f"{candidate.name} {candidate.version}", "looking" if dry_run else "building"
        try:
            with workspace.progress.task(title, doing, is_brief=dry_run) as task:
                build = self._builds.of(package)
                made = build.wheel(
                    [each.name for each in self._receipts],
                    self._needed_by(candidate),
                    dry_run=dry_run,
                    rebuild=workspace.rebuilds and candidate.is_requested,
                )
                task.outcome = "built" if made.result == BUILT else "from the cache"
        except BuildError as error:
            if dry_run and error.missing_module:  # which a real run may have built by now
                return candidate.outcome(BUILT, f"its setup.py needs {error.missing_module} first")
            return replace(
                candidate.outcome(FAILED, str(error)), log=task.log, seconds=task.seconds
            )
        identity = "yet to be built"
        if made.wheel:
            checks.stage(workspace, made.wheel)
            self._note_requirements(package, made.wheel)
            identity = installed_in([workspace.stage])[candidate.name].identity
        self._receipts[candidate] = build.asked.receipt(
            identity, self._built_dependencies(candidate)
        )
        if workspace.installs:
            self._resolution.note_built(candidate.name, identity)
        why = "from the cache" if made.result == CACHED else self._why_built(candidate, made.miss)
        return replace(
            candidate.outcome(made.result, why + only_with(package.kernels)),
            wheel=made.wheel,
            log=task.log,
            seconds=task.seconds,
            receipt=self._receipts[candidate],
            states=made.states,
        )

    def _why_built(self, candidate: Candidate, miss: str) -> str:
        """Return why neither the installed copy, a published wheel nor a cached one would do."""
        reason, old = self._resolution.why_not_reused(candidate.name), self._installed(candidate)
        if not self._resolution.package_of(candidate).top:
            reason = reason or "a folder always goes to its build system"
        elif self._workspace.rebuilds and candidate.is_requested:
            reason = "--rebuild asks for it"
        elif old and old.receipt:
            reason = reason or "the installed one was built from another source"
        return (
            "; ".join(filter(None, (reason, miss)))
            or "no wheel for this torch is published or cached"
        )

    def _installed(self, candidate: Candidate) -> Installed | None:
        return self._workspace.installed.get(candidate.name) if self._workspace.installs else None

    def _is_installed(self, candidate: Candidate, package: Package) -> bool:
        """Whether a fetched source has turned out to be the same as the installed build's."""
        old, is_fetched = self._installed(candidate), bool(package.digest)
        if not (old and old.receipt and is_fetched) or candidate.name in self._resolution.replaced:
            return False
        before = old.receipt.recipe.backend_settings.items()
        is_same = origin_url(old.origin) == candidate.url and old.receipt.source == package.digest
        is_same &= list(package.patches.values()) == list(old.recipe.patches.values())
        is_same &= str(package.kernels or "") == old.recipe.kernels
        return is_same and all(pair in before for pair in package.backend_settings.items())

    def _needed_by(self, candidate: Candidate) -> set[str]:
        """Return the names of the candidates that one needs, to be built or to run."""
        roots = (self._candidates.get(name) for name in self._build_requirements(candidate))
        closures = (
            dependency_closure(root, self._candidates) for root in (candidate, *roots) if root
        )
        return {name for names in closures for name in names}

    def _built_dependencies(self, candidate: Candidate) -> dict[str, str]:
        """Return the identities of its dependencies that we have built, now or earlier, by name."""
        found = {}
        for name in (
            *self._build_requirements(candidate),
            *(each.name for each in candidate.needs()),
        ):
            new, old = self._candidates.get(name), self._workspace.installed.get(name)
            if receipt := self._receipts.get(new) if new else old and old.receipt:
                found[name] = receipt.build
        return found

    def _note_requirements(self, package: Package, wheel: Path) -> None:
        """Tell the resolution if a wheel has requirements that its source's metadata lacked."""
        expected = package.requirements
        package.note_metadata(self._builds.with_undeclared(package, checks.metadata_of(wheel)))
        self._resolution.is_stale |= (
            self._workspace.resolves and not package.requirements <= expected
        )

    def install(self) -> int:
        """Install what has a wheel and needs nothing that has failed. Return how many."""
        folder, versions, ready = self._workspace.scratch / "install", {}, self._installable()
        folder.mkdir()
        for each in (each for each in self._candidates.values() if each.name in ready):
            if wheel := self._outcomes[each].wheel:
                # pip finds a wheel by name only if that has the version in its metadata.
                project, _, tags = wheel.name.split("-", 2)
                version = Version(checks.fields_of(wheel)["Version"])
                wheel = wheel.replace(folder / f"{project}-{version}-{tags}")
                origin = each.origin if each.is_direct else None
                if not each.is_wheel and self._resolution.package_of(each).editable:
                    origin = {**each.origin, "dir_info": {"editable": True}}
                checks.add_records(wheel, origin, self._receipts.get(each))
                versions[each.name] = str(version)
                self._backups.pop(each, None)
        if versions:
            with (
                self._workspace.progress.task("pip", "installing", is_brief=True),
                signals_deferred(),
            ):
                _journal(self._workspace).install(folder, versions, self._resolution.pip.install)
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
