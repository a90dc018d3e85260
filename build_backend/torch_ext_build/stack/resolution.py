"""Asks pip what is missing from the target, after deciding what in it may stay."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_version

from .._util.errors import BuildError
from ..config.pyproject import Project, load_project, marker_holds
from ..config.uv_project import native_packages, pinned_sources
from .candidate import Candidate
from .freshness import is_current, is_from, outdated
from .hashes import resolve_with_hashes
from .installed import dependencies_among, origin_url
from .making import describe
from .outcome import FAILED, KEPT, Outcome
from .package import Package
from .pip import Pip
from .pip_errors import ResolveError
from .requirements_file import Wanted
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
    _pins: dict[str, Source] = field(default_factory=dict)
    _sources: dict[Source, Source] = field(default_factory=dict)  # as typed, and as pip gets each
    _unread: Outcome | None = None  # the last source whose metadata could not be made

    def prepare(self) -> None:
        """Read the projects' pins, and find out what is installed and need not be fetched."""
        for project in () if self.is_repair else self._projects():
            self.workspace.natives.update(native_packages(project))
            for name, url in pinned_sources(project).items():
                if name not in self.workspace.protected:
                    self._pins.setdefault(name, Source(url, name, url=url))
        for source in self.wanted.sources:
            if source.url:
                self._pins.pop(source.name, None)
        self._sources = {source: source for source in self.wanted.sources}
        if self.with_dependencies:
            self._compare_with_installed()

    def _projects(self) -> Iterable[Project]:
        yield from self.wanted.projects
        for path in (source.path for source in self.wanted.sources):
            if path and path.is_dir():
                yield load_project(path)

    def _compare_with_installed(self) -> None:
        workspace, installed = self.workspace, self.workspace.installed
        named = {source: self._with_name(source) for source in self.wanted.sources}
        for name in dependencies_among(installed, named.values()):
            if name not in self.replaced and (reason := outdated(workspace, installed[name])):
                self.replaced[name] = reason
            pin = self._pins.get(name)
            if pin and name not in self.replaced and is_current(workspace, installed[name], pin):
                del self._pins[name]
        for source, found in named.items():
            old = installed.get(found.name) if found.name not in self.replaced else None
            if source.url and old and is_current(workspace, old, source):
                self._sources[source] = source.as_installed(old.name, old.version)
        # A fork that must be rebuilt is not to give way to the release of its name.
        for name in self.replaced.keys() - self._pins.keys():
            old = installed[name]
            is_named = any(s.name == name and (s.url or s.specifier) for s in named.values())
            is_there = not old.folder or old.folder.exists()
            if old.origin and ".whl" not in old.origin["url"] and is_there and not is_named:
                url = origin_url(old.origin)
                self._pins[name] = Source(url, name, url=url, editable=old.is_editable)

    def _with_name(self, source: Source) -> Source:
        owners = (e for e in self.workspace.installed.values() if e.origin and is_from(e, source))
        owner = None if source.name else next(owners, None)
        return replace(source, name=owner.name) if owner else source

    def resolve(self) -> list[Candidate]:
        """Return what is to be installed. A source that fails is noted, and left out."""
        while sources := {
            new: old for old, new in self._sources.items() if old not in self.failures
        }:
            with self.workspace.progress.task("pip", "resolving", is_brief=True) as task:
                self._unread = None
                try:
                    return self._ask_pip(list(sources))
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

    def _ask_pip(self, sources: list[Source]) -> list[Candidate]:
        workspace = self.workspace
        unrelated = [name for name in workspace.habits if self._right_source(name)]
        options = [*self.wanted.resolver_options, *(f"--only-binary={n}" for n in unrelated)]
        options += [f"--no-binary={name}" for name in self.rejected if name not in unrelated]
        constraints = [*self.wanted.constraints, *(pin.line for pin in self._pins.values())]
        # Nothing else may take the place of a source that has failed.
        gone = [
            o.name for s, o in self.failures.items() if s.url and re.fullmatch(r"\w[\w-]*", o.name)
        ]
        constraints += [
            f"{name}<0" for name in (*gone, *(n for n in self.rejected if n in unrelated))
        ]
        if self.with_dependencies:
            constraints += [f"{name}=={version}" for name, version in workspace.protected.items()]
        else:
            options += ["--no-deps", "--ignore-installed"]
        visible = workspace.installed.keys() - self.replaced.keys()
        ask = partial(
            self.pip.resolve, constraints=constraints, visible=visible, describe=self._describe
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
        places = [*self.wanted.sources, *self._pins.values()]
        editable = any(source.editable and source.path == folder for source in places)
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
        for source in (*self.wanted.sources, *self._pins.values()):
            if (
                source.name == candidate.name
                or (place_of(source.url), source.subdirectory) == place
            ):
                return source
        return None

    def kept(self, candidates: Iterable[Candidate]) -> list[Outcome]:
        """Return the sources that are already installed."""
        changing = {candidate.name for candidate in candidates}
        names = (
            new.name
            for old, new in self._sources.items()
            if old not in self.failures and marker_holds(old.marker)
        )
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
