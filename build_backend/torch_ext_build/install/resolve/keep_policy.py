"""Decides which installed packages may stay, and so what pip is asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ...probe.pins import parse_version
from ...spec.pyproject import marker_holds
from ..sources.installed import Installed, needed_by, origin_url
from ..sources.package import Package
from ..sources.source import Source, sources_of
from ..workspace import Workspace
from .candidate import Candidate
from .freshness import changed_request, is_current, is_from, is_listed_release, unfit
from .pip_errors import Limit


@dataclass
class KeepPolicy:
    """Sorts installed packages into those to keep and those to replace."""

    workspace: Workspace
    sources: Sequence[Source]
    pins: dict[str, Source]  # where projects say that packages come from
    replaced: dict[str, str]  # the installed packages that must go, and why
    is_repair: bool = False
    fetched: set[str] = field(default_factory=set)  # the names of the packages at bare URLs
    _seen: set[str] = field(default_factory=set)
    _current: dict[Source, Installed] = field(default_factory=dict)  # these need no fetching

    def start(self) -> None:
        """Check the installed packages that the sources name or need."""
        workspace, installed = self.workspace, self.workspace.installed
        named = {source: self.with_name(source) for source in self.sources}
        workspace.named.update(() if self.is_repair else (s.name for s in named.values()))
        self.extend(named.values(), {})
        for source, name in (
            (s, found.name) for s, found in named.items() if found.name in installed
        ):
            if source.url:
                self._check_source(source, installed[name])
            elif name in workspace.routes.files and name not in self.replaced:
                old = installed[name]  # `==1.0` would accept its 1.0+cpu, which a build may add
                if old.origin or (
                    "+" in old.version and "+" not in source.specifier and not old.receipt
                ):
                    self.replaced[name] = "the lock has it from an index"
            is_compiled = installed[name].binaries or installed[name].receipt
            if (
                workspace.rebuilds
                and name not in workspace.protected
                and (source.url or is_compiled)
            ):
                self.replaced.setdefault(name, "--rebuild asks for it")

    def extend(self, needed: Iterable[Source], new_builds: Mapping[str, str]) -> None:
        """Check more installed packages, and add those that must be rebuilt to `replaced`.

        `new_builds` has the identities of the wheels that have been built. A package that was built
        against another build of one of them is replaced too.
        """
        workspace, installed = self.workspace, self.workspace.installed
        names = {source.name for source in needed_by(installed, needed)} & installed.keys()
        asked_for = {self.with_name(source).name for source in self.sources}
        for name in names - self._seen - self.replaced.keys():
            if reason := unfit(workspace, installed[name]):
                self._replace(name, reason, is_repeat=True)
            elif reason := changed_request(workspace, installed[name]):
                self._replace(name, reason, is_repeat=name not in asked_for)
            if name in self.pins:
                self._check_source(self.pins[name], installed[name])
        self._seen |= names
        for name in self._seen - self.hidden() - new_builds.keys():
            receipt = installed[name].receipt
            for other, build in receipt.against.items() if receipt else ():
                old = installed[other].receipt if other in installed else None
                if new_builds.get(other, old.build if old else build) != build:
                    reason = f"the installed one was built with another {other}"
                    self._replace(name, reason, is_repeat=True)

    def _replace(self, name: str, reason: str, *, is_repeat: bool) -> None:
        self.replaced[name] = reason
        self.workspace.repeated.update([name] * is_repeat)

    def _check_source(self, source: Source, installed: Installed) -> None:
        """Note a source that needs no fetching. Any other is built as the user asks for now."""
        if self.is_repair:
            return
        if is_current(installed, source):
            self._current[source] = installed
        else:
            self.workspace.repeated.discard(installed.name)

    def is_satisfied(self, sources: Iterable[Source], constraints: Sequence[Source]) -> bool:
        """Whether pip would plainly find nothing to do, which it takes a second to say."""
        installed, hidden = self.workspace.installed, self.hidden()
        needed = needed_by(installed, (source for source in sources if marker_holds(source.marker)))
        names = {source.name for source in needed}
        limits = [each for each in constraints if each.name in names and marker_holds(each.marker)]
        return all(
            not (each.url or each.name in hidden)
            and (version := each.name in installed and parse_version(installed[each.name].version))
            and SpecifierSet(each.specifier).contains(version, prereleases=True)
            for each in (*needed, *limits)
        )

    def with_name(self, source: Source) -> Source:
        """Return a source with a name: its own, or that of the distribution installed from it."""
        owners = (e for e in self.workspace.installed.values() if e.origin and is_from(e, source))
        owner = None if source.name else next(owners, None)
        return replace(source, name=owner.name) if owner else source

    def for_pip(self, source: Source) -> Source:
        """Return the source to give pip: `name==version` if it is installed and current."""
        old = self._current.get(source)
        if old and old.name not in self.replaced:
            return source.as_installed(old.name, old.version)
        return source

    def hidden(self) -> set[str]:
        """Return the installed packages to hide from pip, so that it replaces them.

        That includes any with a URL to fetch, as pip would keep an installed one of the same
        version. A wheelhouse needs its own wheel of all that does not come with torch.
        """
        if not (workspace := self.workspace).installs:
            named = {source.name for source in self.sources if source.url}
            return workspace.installed.keys() - (workspace.image_packages - named)
        direct = [source for source in (*self.sources, *self.places()) if self.for_pip(source).url]
        return {*self.replaced, *self.fetched, *(self.with_name(s).name for s in direct)}

    def places(self) -> list[Source]:
        """Return URL constraints: the projects' pins, and the origins of packages to rebuild."""
        places = {name: pin for name, pin in self.pins.items() if self.for_pip(pin) is pin}
        # Rebuild a fork from its own origin, and not from the index's package of that name.
        named = {s.name for s in map(self.with_name, self.sources) if s.url or s.specifier}
        for name in self.replaced.keys() - self.pins.keys() - named:
            old = self.workspace.installed[name]
            is_there = not old.folder or old.folder.exists()
            if old.origin and ".whl" not in old.origin["url"] and is_there:
                url = origin_url(old.origin)
                places[name] = Source(url, name, url=url, editable=old.is_editable)
        return list(places.values())

    def unasked(self) -> dict[str, Installed]:
        """Return the packages that would be replaced from an index, though nobody said which."""
        sources = [*map(self.with_name, self.sources), *self.places()]
        named = {s.name for s in sources if s.url or (s.specifier and not self.is_repair)}
        named |= {*self.workspace.routes.tied, *self.workspace.routes.files}
        return {name: self.workspace.installed[name] for name in self.replaced.keys() - named}

    def require_same_source(self, sdist: Package, others: Collection[Package]) -> None:
        """Raise if an index's sdist would replace a build of another source.

        It may if the indexes have that source too, or if one of `others` needs another version.
        """
        old = self.unasked().get(sdist.name)
        if not (old and old.receipt):
            return
        namesakes = (each for each in (sdist, *others) if each.name == old.name)
        if any(old.receipt.is_of_source(each.digest, each.root) for each in namesakes):
            return
        needs = (
            n for each in others for n in each.requirements if canonicalize_name(n.name) == old.name
        )
        if all(needed.specifier.contains(old.version, prereleases=True) for needed in needs):
            raise BuildError(
                f"the index's sdist of {old.name} is not the one that {old.name} {old.version} was "
                "built from, and may be someone else's. Name the source, or to take this one, "
                f"run: torch-ext-build install '{old.name}>=0'"
            )

    def to_build(self) -> list[str]:
        """Return the packages for which a published wheel may drop a request, or be another's."""
        workspace = self.workspace
        unlisted = [n for n, old in self.unasked().items() if not is_listed_release(old)]
        return [*filter(workspace.edits_of, {*workspace.packages, *workspace.installed})] + [
            name
            for name in self.replaced
            if not (name in workspace.routes.files and workspace.installed[name].origin)
            if (receipt := workspace.installed[name].receipt)
            and (name not in workspace.repeated or receipt.recipe.is_custom or name in unlisted)
        ]

    def preferred_versions(self) -> list[str]:
        """Return constraints that rebuild packages from an index at their installed versions.

        pip keeps a version that satisfies the request, but it cannot see those that we replace.
        """
        sources = [*map(self.with_name, self.sources), *self.places()]
        constraints = []
        for name in sorted(self.replaced.keys() - self.fetched):
            version = self.workspace.installed[name].version.partition("+")[0]
            own = [source for source in sources if source.name == name]
            if parse_version(version) and not any(s.url or "==" in s.specifier for s in own):
                constraints.append(f"{name}=={version}")
        return constraints

    def torch_constraints(self) -> dict[str, Limit]:
        """Return the constraints that keep torch and its dependencies intact, with explanations."""
        workspace, installed = self.workspace, self.workspace.installed
        limits = {
            f"{name}=={version}": Limit(f"the target has {name} {version}")
            for name, version in workspace.protected.items()
        }
        pending = ["torch"] if "torch" in installed else []
        for owner in pending:  # grows as it goes
            for needed in installed[owner].requirements:
                name = canonicalize_name(needed.name)
                if name not in installed or not marker_holds(str(needed.marker or "")):
                    continue
                pending += [name] if name not in pending else []
                is_met = needed.specifier.contains(installed[name].version or "0", prereleases=True)
                if needed.specifier and is_met and name not in workspace.protected:
                    whose = "torch" if owner == "torch" else f"torch, through {owner},"
                    text = f"{name}{needed.specifier}"
                    limits[text] = Limit(f"the target's {whose} needs {text}")
        return limits

    def _extras_in_use(self, changing: Collection[str]) -> dict[str, set[str]]:
        """Return the extras of each package that the installed ones which stay ask for."""
        installed = self.workspace.installed
        staying = [Source(name, name) for name in sorted(installed) if name not in changing]
        of_torch = sources_of(installed["torch"].requirements, [""]) if "torch" in installed else []
        extras: defaultdict[str, set[str]] = defaultdict(set)
        for source in needed_by(installed, [*of_torch, *staying]):
            extras[source.name].update(source.extra_names)
        return extras

    def unmet_extras(self, candidates: Sequence[Candidate]) -> list[Source]:
        """Return the extras in use for which a package's new version needs more than there is."""
        installed, new = self.workspace.installed, {each.name: each.version for each in candidates}
        versions = {name: each.version for name, each in installed.items()} | new
        extras, unmet = self._extras_in_use(new) if new.keys() & installed else {}, []
        for each in (each for each in candidates if each.name in extras):
            text = f"[{','.join(sorted(extras[each.name] - {''}))}]"
            added = set(each.needs(text)) - set(each.needs())
            if not all(s.name in versions and s.accepts(versions[s.name]) for s in added):
                unmet.append(Source(each.name + text, each.name, text))
        return unmet

    def broken_requirements(self, versions: Mapping[str, str]) -> dict[str, Limit]:
        """Return as constraints the requirements that are met now, and not with these versions."""
        installed, limits = self.workspace.installed, {}
        if versions.keys().isdisjoint(installed):
            return {}
        extras = self._extras_in_use(versions)
        for owner in sorted(installed.keys() - versions.keys()):
            for needed in installed[owner].requirements:
                name = canonicalize_name(needed.name)
                if name not in versions or name not in installed:
                    continue
                accepts = partial(needed.specifier.contains, prereleases=True)
                was_met = parse_version(old := installed[name].version) and accepts(old)
                applies = any(marker_holds(str(needed.marker or ""), e) for e in extras[owner])
                if was_met and applies and not accepts(versions[name]):
                    text = f"{name}{needed.specifier}"
                    limits[text] = Limit(
                        f"the target's {owner} needs {text}",
                        "installed packages are kept working. Also ask for a version of "
                        f"{owner} that accepts it, uninstall {owner}, or pass --override {name}",
                    )
        return limits
