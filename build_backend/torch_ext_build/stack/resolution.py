"""Asks pip what is missing from the target, after deciding what in it may stay."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_version

from .._util.errors import BuildError
from ..config.pyproject import Project, load_project, marker_holds
from ..config.uv_project import editable_sources, native_packages, pinned_sources
from .candidate import Candidate
from .hashes import resolve_with_hashes
from .installed import origin_url
from .making import describe
from .outcome import FAILED, KEPT, Outcome
from .package import Package
from .pip import Pip
from .pip_errors import ResolveError
from .requirements_file import Wanted
from .review import Review
from .sources import Source, place_of
from .workspace import Workspace


@dataclass
class Resolution:
    workspace: Workspace
    pip: Pip
    wanted: Wanted
    with_dependencies: bool = True
    is_repair: bool = False  # each package then fails by itself, and no project pins it
    replaced: dict[str, str] = field(default_factory=dict)  # installed packages, and why
    rejected: dict[str, str] = field(default_factory=dict)  # published wheels, and why
    failures: dict[Source, Outcome] = field(default_factory=dict)
    true_metadata: dict[str, str] = field(default_factory=dict)  # by the source's digest
    _packages: dict[str, Package] = field(default_factory=dict)
    _review: Review = field(init=False)
    _unread: Outcome | None = None  # the last source whose metadata could not be made

    def prepare(self) -> None:
        """Read the projects' pins, and find out what is installed and need not be fetched."""
        pins: dict[str, Source] = {}
        taken = {*self.workspace.protected, *(s.name for s in self.wanted.sources if s.url)}
        for project in () if self.is_repair else self._projects():
            self.workspace.natives.update(native_packages(project))
            for name, url in pinned_sources(project).items():
                if name not in taken:
                    editable = self.with_dependencies and name in editable_sources(project)
                    pins.setdefault(name, Source(url, name, url=url, editable=editable))
        self._review = Review(self.workspace, self.wanted.sources, pins, self.replaced)
        if self.with_dependencies:
            self._review.start()

    def _projects(self) -> Iterable[Project]:
        yield from self.wanted.projects
        for path in (source.path for source in self.wanted.sources):
            if path and path.is_dir():
                yield load_project(path)

    @property
    def _sources(self) -> dict[Source, Source]:
        """The sources that have not failed: as pip gets each, and as it was typed."""
        return {self._review.for_pip(s): s for s in self.wanted.sources if s not in self.failures}

    @property
    def _places(self) -> list[Source]:
        return [*self.wanted.sources, *self._review.places()]

    def resolve(self) -> list[Candidate]:
        """Return what is to be installed. A source that fails is noted, and left out."""
        while sources := self._sources:
            with self.workspace.progress.task("pip", "resolving", is_brief=True) as task:
                self._unread = None
                try:
                    before = self._out_of_sight()
                    candidates = self._ask_pip(list(sources))
                    if self.with_dependencies:
                        self._review_needs_of(candidates)
                    if before == self._out_of_sight():
                        return candidates
                except ResolveError as error:
                    task.keeps_log = True
                    source = sources.get(error.source) if error.source else None
                    source = source or (next(iter(sources.values())) if len(sources) == 1 else None)
                    outcome = self._failure(source, error, task.log)
                    is_unrelated = self._right_source(error.missing) is not None
                    if not source or (not self.is_repair and (error.is_conflict or is_unrelated)):
                        raise BuildError(outcome.reason) from None
                    self.failures[source] = outcome
                    self.workspace.progress.message(f"{source.label}: failed", important=True)
        return []

    def _out_of_sight(self) -> set[str]:
        return self._review.hidden() & self.workspace.installed.keys()

    def _review_needs_of(self, candidates: Sequence[Candidate]) -> None:
        extras = {source.name: source.extras for source in self.wanted.sources}
        needed = [source for each in candidates for source in each.needs(extras.get(each.name, ""))]
        new = {each.name for each in candidates}
        digests = {c.name: self.package_of(c).digest for c in candidates if not c.is_wheel}
        self._review.extend((source for source in needed if source.name not in new), digests)

    def _ask_pip(self, sources: list[Source]) -> list[Candidate]:
        workspace = self.workspace
        unrelated = [name for name in workspace.habits if self._right_source(name)]
        options = [*self.wanted.resolver_options, *(f"--only-binary={n}" for n in unrelated)]
        options += [f"--no-binary={name}" for name in self.rejected if name not in unrelated]
        constraints = [*self.wanted.constraints, *(pin.line for pin in self._review.places())]
        # Nothing else may take the place of a source that has failed.
        gone = [
            o.name for s, o in self.failures.items() if s.url and re.fullmatch(r"\w[\w-]*", o.name)
        ]
        constraints += [
            f"{name}<0" for name in (*gone, *(n for n in self.rejected if n in unrelated))
        ]
        limits = self._review.limits_of_torch() if self.with_dependencies else {}
        if not self.with_dependencies:
            options += ["--no-deps", "--ignore-installed"]
        visible = workspace.installed.keys() - self._review.hidden()
        ask = partial(
            self.pip.resolve,
            constraints=constraints,
            limits=limits,
            visible=visible,
            describe=self._describe,
        )
        candidates = resolve_with_hashes(ask, sources, options)
        for each in (each for each in candidates if each.name in workspace.protected):
            if self.with_dependencies:
                raise ResolveError(
                    f"{each.url} would replace the target's {each.name} "
                    f"{workspace.protected[each.name]}, which is never changed here. Leave it out.",
                    self.source_of(each),
                    is_conflict=True,
                )
        return candidates

    def _right_source(self, name: str) -> str | None:
        habits = self.workspace.habits.get(name)
        return habits.source if habits and habits.source else None

    def _failure(self, source: Source | None, error: ResolveError, log: Path | None) -> Outcome:
        text, name = str(error), error.missing
        if right := self._right_source(name):
            text = (
                f"the name {name} on an index is not known to be that project, so it is not built. "
                f"Name its repository, or your fork: '{name} @ {right}@COMMIT'"
            )
        elif name in self.rejected:
            text = (
                f"the published wheel of {name} does not fit ({self.rejected[name]}), and no index "
                "has an sdist of it. Name its repository, or pass -C torch.audit=warn to take it."
            )
        if source is None:
            return Outcome("", "", FAILED, "", text)
        unread = self._unread
        name = source.name or (unread.name if unread else "") or source.label
        return Outcome(name, "", FAILED, source.typed, text, unread.log if unread else log)

    def _describe(self, folder: Path, top: Path | None, config: dict[str, Any], label: str) -> str:
        editable = any(source.editable and source.path == folder for source in self._places)
        package = Package(
            folder, top, self.workspace.cache, backend_settings=config, editable=editable
        )
        with self.workspace.progress.task(package.label or label, "reading", is_brief=True) as task:
            try:
                text = self.true_metadata.get(package.digest) or describe(
                    self.workspace, package, needs_dependencies=self.with_dependencies
                )
            except BuildError:
                self._unread = Outcome(package.name, "", FAILED, "", log=task.log)
                raise
        package.note_metadata(text)
        if top and top.name.startswith("pip-req-build"):  # its folder for a URL with no name
            self._review.fetched.add(package.name)
        self._packages[f"{package.name} {canonicalize_version(package.version)}"] = package
        return text

    @property
    def lessons(self) -> int:
        """A number that grows whenever pip would now give another answer."""
        return len(self.rejected) + len(self.true_metadata)

    def why_not_reused(self, name: str) -> str | None:
        if problem := self.rejected.get(name):
            return f"the published wheel does not fit ({problem})"
        return self.replaced.get(name)

    def package_of(self, candidate: Candidate) -> Package:
        return self._packages[f"{candidate.name} {canonicalize_version(candidate.version)}"]

    def source_of(self, candidate: Candidate) -> Source | None:
        """Return what the user has typed for a candidate, if anything."""
        place = place_of(candidate.url), candidate.origin.get("subdirectory", "")
        for source in self._places:
            if (
                source.name == candidate.name
                or (place_of(source.url), source.subdirectory) == place
            ):
                return source
        return None

    def kept(self, candidates: Iterable[Candidate]) -> list[Outcome]:
        """Return the sources that are already installed."""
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
                "already installed",
            )
            for each in filter(None, found)
        ]
