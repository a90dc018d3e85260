"""Takes a lock's packages without a resolver, and checks what the lock could not know."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement

from ..._util.errors import BuildError
from ...spec.pyproject import requirements_among
from ..sources.lock import Lock
from ..sources.source import Source, sources_of
from ..workspace import Workspace
from .candidate import Candidate


@dataclass
class LockedPackages:
    workspace: Workspace
    lock: Lock
    dry_run: bool
    unfetched: set[str] = field(default_factory=set)  # the sources that a dry run would build

    def split(
        self,
        sources: Iterable[Source],
        visible: Collection[str],
        built: Collection[str],
        limits: Iterable[str],
    ) -> tuple[list[Candidate], list[Source]]:
        """Return the candidates that the lock alone gives, and the sources that pip must fetch.

        Those include any that is against the `limits`, so that pip reports the conflict.
        """
        known, rest, installed = [], [], self.workspace.installed
        bounds = sources_of(requirements_among(limits), [""])
        for source in sources:
            name, locked = source.name, self.lock.packages[source.name]
            is_there = self.workspace.resolves and name in visible and not source.url
            if not all(b.accepts(locked.version) for b in bounds if b.name == name):
                rest.append(source)
            elif is_there and source.accepts(installed[name].version):
                continue
            elif locked.wheel and name not in built:
                known.append(self._candidate(source, locked.wheel))
            elif self._needs_no_fetch(name) and (url := source.url or locked.sdist):
                known.append(self._candidate(source, url))
                self.unfetched.add(name)
            else:
                rest.append(source)
        return known, rest

    def _needs_no_fetch(self, name: str) -> bool:
        """Whether a dry run can spare a source's download. It does try patches and `kernels`."""
        url = self.lock.packages[name].source.url
        return self.dry_run and not (self.workspace.edits_of(name) or ".whl" in url)

    def why_built(self, name: str) -> str:
        is_cached = self.workspace.has_cached_wheel(name)
        return "unless a cached wheel of it fits" if is_cached else "no wheel of it is cached"

    def _candidate(self, source: Source, url: str) -> Candidate:
        name, graph = source.name, self.lock.graph
        place, _, fragment = url.partition("#")
        hashes = dict([fragment.split("=", 1)]) if fragment and not source.url else {}
        return Candidate(
            name,
            url if source.url else place,
            self.lock.packages[name].version,
            [Requirement(each.name) for each in (graph.needs(name) if graph else ())],
            {"url": place, "archive_info": {"hashes": hashes}},
            url,
            is_direct=bool(source.url),
            is_requested=bool(source.url) or name in self.workspace.extensions,
        )

    def check(
        self, candidate: Candidate, requirements: Sequence[Requirement], left_out: Collection[str]
    ) -> None:
        """Raise if a package needs another torch than the target's, or a folder has new needs."""
        protected, packages = self.workspace.protected, self.lock.packages
        for needed in sources_of(requirements, [""]):
            name, says = needed.name, f"{candidate.name} {candidate.version} needs {needed.typed}"
            if name in protected and not needed.accepts(protected[name]):
                raise BuildError(
                    f"{says}, but the target has {name} {protected[name]}, which is never changed "
                    f"here. Lock for this torch, change torch first, or pass --override {name}."
                )
            is_met = name in packages and needed.accepts(packages[name].version)
            is_excused = name in protected or name in left_out or not self.lock.graph
            if "dir_info" in candidate.origin and not (is_met or is_excused):
                raise BuildError(f"{self.lock.path} is out of date: {says}. Run `uv lock`.")
