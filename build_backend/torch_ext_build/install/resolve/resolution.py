"""Resolves what is missing from the target with pip, and tracks the sources that have failed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_version

from ..._util.errors import BuildError
from ...spec.pyproject import marker_holds
from ..outcome import FAILED, KEPT, Outcome, only_with
from ..sources.installed import origin_url
from ..sources.package import BARE_URL_FOLDER, Package
from ..sources.source import Source, bare_url, parse_source
from ..sources.wanted import Wanted
from ..workspace import Workspace
from .candidate import Candidate, dependency_closure
from .freshness import unknown_origin
from .hashes import resolve_with_hashes
from .keep_policy import KeepPolicy
from .locked import LockedPackages
from .origins import Origins
from .pip import Pip, configured_constraints
from .pip_errors import ResolveError


@dataclass
class Resolution:
    """The state of one command's dependency resolution, which may take several runs of pip."""

    workspace: Workspace
    wanted: Wanted
    read: Callable[[Package], Package]  # patches a source, and runs its backend if need be
    dry_run: bool = False
    is_repair: bool = False  # each package then fails by itself, and no project pins it
    replaced: dict[str, str] = field(default_factory=dict)  # installed packages, and why
    rejected: dict[str, str] = field(default_factory=dict)  # published wheels, and why
    failures: dict[Source, Outcome] = field(default_factory=dict)
    is_stale: bool = False  # pip would now resolve differently
    _packages: dict[str, Package] = field(default_factory=dict)  # by name and version
    _described: dict[object, Package] = field(default_factory=dict)  # pip asks in each of its runs
    _builds: dict[str, str] = field(default_factory=dict)  # the identities of our wheels, by name
    _names: dict[str, str] = field(default_factory=dict)  # of the sources read so far, by URL
    _origins: Origins = field(init=False)
    _policy: KeepPolicy = field(init=False)
    _metadata_failure: Outcome | None = None  # the last source whose metadata could not be made

    @cached_property
    def pip(self) -> Pip:
        return Pip(self.workspace)

    @cached_property
    def locked(self) -> LockedPackages | None:
        """The lock, if all the sources are its own, so that no resolver is needed."""
        wanted, lock = self.wanted, self.wanted.lock
        if lock and wanted.no_deps and all(s.name in lock.packages for s in wanted.sources):
            return LockedPackages(self.workspace, lock, self.dry_run)
        return None

    def prepare(self) -> None:
        """Read where packages come from, and decide which installed ones may stay."""
        self._origins = Origins.of(self.workspace, self.wanted, is_repair=self.is_repair)
        self._policy = KeepPolicy(
            self.workspace, self.wanted.sources, self._origins.pins, self.replaced, self.is_repair
        )
        if self.workspace.installs:
            self._policy.start()

    @property
    def _sources(self) -> dict[Source, Source]:
        """The sources that have not failed: each as pip gets it, mapped to the typed one."""
        return {self._policy.for_pip(s): s for s in self.wanted.sources if s not in self.failures}

    @property
    def _places(self) -> list[Source]:
        """The user's sources, and the pinned locations of other packages."""
        return [*self.wanted.sources, *self._policy.places()]

    def resolve(self) -> list[Candidate]:
        """Return the candidates to install.

        A source that fails is recorded in `failures`, and pip is run again without it. pip is also
        run again if its result shows that another installed package must be replaced. Outside
        `repair`, a conflict fails the whole command.
        """
        self.is_stale = False
        while (sources := self._sources) and not self._has_nothing_to_do(sources):
            with self.workspace.progress.task("pip", "resolving", is_brief=True) as task:
                try:
                    before = self._hidden()
                    candidates = self._resolve_keeping_versions(list(sources))
                    if self.workspace.installs:
                        self._review_dependencies(candidates)
                    if before == self._hidden():
                        return candidates
                except ResolveError as error:
                    task.keeps_log = True
                    source = sources.get(error.source) if error.source else None
                    source = source or (next(iter(sources.values())) if len(sources) == 1 else None)
                    outcome = self._failure(source, error, task.log)
                    is_unrelated = self._true_repository(error.missing) is not None
                    if not source or (not self.is_repair and (error.is_conflict or is_unrelated)):
                        raise BuildError(outcome.reason) from None
                    self.failures[source] = outcome
                    self.workspace.progress.message(f"{source.label}: failed", important=True)
        return []

    def _has_nothing_to_do(self, sources: Iterable[Source]) -> bool:
        constraints = configured_constraints(self.workspace) if self.workspace.installs else None
        if constraints is None or self.failures:
            return False
        lines = (line.partition(" --")[0] for line in (*constraints, *self.wanted.constraints))
        return self._policy.is_satisfied(sources, list(map(parse_source, lines)))

    def _hidden(self) -> set[str]:
        return self._policy.hidden() & self.workspace.installed.keys()

    def _review_dependencies(self, candidates: Sequence[Candidate]) -> None:
        """Check the installed packages that these candidates depend on."""
        extras = {source.name: source.extras for source in self.wanted.sources}
        needed = [source for each in candidates for source in each.needs(extras.get(each.name, ""))]
        new = {each.name for each in candidates}
        self._policy.extend((source for source in needed if source.name not in new), self._builds)

    def _resolve_keeping_versions(self, sources: list[Source]) -> list[Candidate]:
        """Resolve, and keep each rebuilt package at its installed version where that can be done.

        pip has no soft constraints. So if they cannot all be met, they are added one at a time.
        """
        if preferred := self._policy.preferred_versions():
            with contextlib.suppress(ResolveError):
                return self._run_pip(sources, preferred)
        candidates = self._run_pip(sources, [])
        met: list[str] = []
        for constraint in preferred:
            with contextlib.suppress(ResolveError):
                candidates = self._run_pip(sources, [*met, constraint])
                met.append(constraint)
        return candidates

    def _run_pip(self, sources: list[Source], versions: Sequence[str]) -> list[Candidate]:
        """Run pip's resolver once, with `versions` as further constraints. Raises ResolveError."""
        workspace, self._metadata_failure = self.workspace, None
        unrelated = [name for name in workspace.packages if self._true_repository(name)]
        options = [*self.wanted.resolver_options, *(f"--only-binary={n}" for n in unrelated)]
        built = [*self.rejected, *self._policy.to_build()]
        options += [f"--no-binary={name}" for name in built if name not in unrelated]
        constraints = [*self.wanted.constraints, *(pin.line for pin in self._policy.places())]
        # No version is below 0, so this keeps an index from standing in for a failed source.
        barred = [self._name_of(source) for source in self.failures if source.url]
        barred += [name for name in self.rejected if name in unrelated]
        visible = workspace.installed.keys() - self._policy.hidden()
        for name in self._without_origin():
            if workspace.installs and name in visible:
                constraints.append(f"{name}=={workspace.installed[name].version}")
            else:
                barred.append(name)
        constraints += [*versions, *(f"{name}<0" for name in barred if name)]
        limits = self._policy.torch_constraints() if workspace.resolves else {}
        if not workspace.resolves:
            options += ["--ignore-installed"]
        if self.wanted.no_deps or not workspace.resolves:
            options += ["--no-deps"]

        def ask(asked: Sequence[Source], **more: Any) -> list[Candidate]:
            return self.pip.resolve(
                asked, constraints, visible=visible, describe=self._describe, **more
            )

        while True:  # Each round adds a limit. Only pip's answer shows whose requirements count.
            candidates: list[Candidate] = []
            rest = sources
            if self.locked:
                bounds = [*limits, *self.wanted.constraints]
                candidates, rest = self.locked.split(sources, visible, built, bounds)
            if rest:
                candidates += resolve_with_hashes(partial(ask, limits=limits), rest, options)
            changes = {each.name: each.version for each in candidates if workspace.resolves}
            has_deps = workspace.installs and not self.wanted.no_deps
            extras = self._policy.unmet_extras(candidates) if has_deps else []
            extras = [source for source in extras if source not in sources]
            broken = self._policy.broken_requirements(changes)
            if broken.keys() <= limits.keys() and not extras:
                break
            limits, sources = limits | broken, [*sources, *extras]
        for each in (each for each in candidates if each.name in workspace.protected):
            if workspace.resolves:
                raise ResolveError(
                    f"{each.url} would replace the target's {each.name} "
                    f"{workspace.protected[each.name]}, which is never changed here. Leave it out.",
                    self.source_of(each),
                    is_conflict=True,
                )
        for each in (each for each in candidates if not each.is_direct):
            if problem := self._substitution_error(each.name):
                raise ResolveError(problem, self._source_needing(each, candidates))
        return candidates

    def _without_origin(self) -> dict[str, str]:
        """Return the packages that no index may supply, each with the reason."""
        reasons = {n: unknown_origin(o) for n, o in self._policy.unasked().items()}
        return {name: why for name, why in reasons.items() if why} | self._origins.unknown

    def _name_of(self, source: Source) -> str:
        """Return the name of a source's package, or "" if nothing has shown it yet."""
        return source.name or self._names.get(source.url) or self._policy.with_name(source).name

    def _substitution_error(self, name: str) -> str | None:
        """Return an error if a dependency on an index may be a stranger's copy of a failed source.

        A source that fails before its name is known may be any package that the user has not named.
        """
        unknown = [source for source in self.failures if not self._name_of(source)]
        if not unknown or any(source.name == name for source in self._places):
            return None
        return (
            f"it needs {name}, which is not taken from an index, as it may be the package in "
            f"{unknown[0].typed}, which has failed. Name that package: 'NAME @ {unknown[0].typed}'"
        )

    def _source_needing(self, needed: Candidate, candidates: Sequence[Candidate]) -> Source | None:
        by_name = {each.name: each for each in candidates}
        roots = (each for each in candidates if each.is_requested)
        root = next((r for r in roots if needed.name in dependency_closure(r, by_name)), None)
        return self.source_of(root) if root else None

    def _true_repository(self, name: str) -> str | None:
        """Return the true repository of a package whose name on an index is someone else's."""
        listed = self.workspace.packages.get(name)
        return listed.source if listed and listed.source else None

    def _failure(self, source: Source | None, error: ResolveError, log: Path | None) -> Outcome:
        """Return the outcome for a source that pip could not resolve."""
        text, name = str(error), error.missing
        if right := self._true_repository(name):
            text = (
                f"the name {name} on an index is not known to be that project, so it is not built. "
                f"Name its repository, or your fork: '{name} @ {right}@COMMIT'"
            )
        elif why := self._without_origin().get(name):
            text = why
        elif name and (edits := self.workspace.edits_of(name)):
            text = f"{name} has {edits}, and no index has an sdist of it. Name its repository"
            text += "." if edits == "patches" else ", or the path of a wheel that has them."
        elif name in self.rejected:
            text = (
                f"{name}: {self.rejected[name]}, and no index has an sdist of it. Name its "
                "repository. -C torch.audit=warn takes a wheel that does not fit."
            )
        elif name in self._policy.to_build():
            text = (
                f"{name} must be built again, and no index has an sdist of it. Name its source, or "
                "uninstall it to take a published wheel, which has none of your settings."
            )
        if index := self.workspace.routes.tied.get(name):
            text = f"{name} is tied to the index {index.name}, and there: {text}"
        if source is None:
            return Outcome("", "", FAILED, "", text)
        failed = self._metadata_failure
        name = self._name_of(source) or (failed.name if failed else "") or source.label
        return replace(
            failed or Outcome(name, "", FAILED, "", log=log),
            name=name,
            source=source.typed,
            reason=text,
        )

    def _describe(
        self, folder: Path, top: Path | None, config: dict[str, Any], source: Source | None
    ) -> str:
        """Return the METADATA of the project in `folder`, which pip has fetched for `source`."""
        editable = any(source.editable and source.path == folder for source in self._places)
        package = Package(folder, top, backend_settings=config, editable=editable)
        package = self._described.get(key := (package.digest or folder, ascii(config)), package)
        is_bare_url = top is not None and top.name.startswith(BARE_URL_FOLDER)
        if top and not is_bare_url and (problem := self._substitution_error(package.name)):
            raise BuildError(problem)  # before any of its code runs
        if top and not is_bare_url:
            self._policy.require_same_source(package, self._described.values())
        is_own = source is not None and (is_bare_url or source.path == folder.resolve())
        package.is_named = is_own and not self.is_repair and source in self.wanted.sources
        label = package.label or (source.label if source else "")
        with self.workspace.progress.task(label, "reading", is_brief=True) as task:
            try:
                if key not in self._described:
                    package = self._described[key] = self.read(package)
            except BuildError as error:
                self._metadata_failure = Outcome(package.name, "", FAILED, "", log=task.log)
                self._metadata_failure.missing_module = error.missing_module
                raise
            finally:
                if source and is_own and package.has_known_name:
                    self._names.setdefault(source.url, package.name)
        if is_bare_url:
            self._policy.fetched.add(package.name)
        self._packages[f"{package.name} {canonicalize_version(package.version)}"] = package
        return package.metadata

    def reject(self, name: str, problem: str) -> None:
        """Make pip look for an sdist in place of a published wheel."""
        self.rejected[name], self.is_stale = problem, True

    def note_built(self, name: str, build: str) -> None:
        """Replace the installed packages that were built against another build of this one."""
        before, self._builds[name] = self._hidden(), build
        self._policy.extend((), self._builds)
        self.is_stale |= before != self._hidden()

    def why_not_reused(self, name: str) -> str | None:
        """Return why a published wheel or the installed copy was not used, if there was one."""
        return self.rejected.get(name) or self.replaced.get(name)

    def package_of(self, candidate: Candidate) -> Package:
        return self._packages[f"{candidate.name} {canonicalize_version(candidate.version)}"]

    def source_of(self, candidate: Candidate) -> Source | None:
        """Return the source or the pin that a candidate comes from, if any."""
        return next(self._sources_of(candidate), None)

    def url_of(self, candidate: Candidate) -> str:
        """Return a candidate's URL, with the credentials that its source or its pin has."""
        return next((s.url for s in self._sources_of(candidate) if s.url), candidate.download_url)

    def _sources_of(self, candidate: Candidate) -> Iterator[Source]:
        place = bare_url(candidate.url), candidate.origin.get("subdirectory", "")
        for source in self._places:
            if (
                source.name == candidate.name
                or (bare_url(source.url), source.subdirectory) == place
            ):
                yield source

    def kept(self, candidates: Iterable[Candidate]) -> list[Outcome]:
        """Return an outcome for each source that is already installed."""
        changing = {candidate.name for candidate in candidates}
        names = (source.name for source in self._sources if marker_holds(source.marker))
        found = (
            self.workspace.installed.get(name)
            for name in dict.fromkeys(names)
            if name not in changing
        )
        return [
            Outcome(
                each.name,
                each.version,
                KEPT,
                origin_url(each.origin) or "index",
                "already installed" + only_with(each.recipe.kernels),
                is_minor=bool(self.locked) and not (each.origin or each.receipt),
            )
            for each in filter(None, found)
        ]
