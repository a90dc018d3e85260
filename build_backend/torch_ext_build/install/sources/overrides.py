"""The requirements that the user puts in place of those that packages declare."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ...spec.pyproject import Project, marker_holds, requirements_among
from ...spec.settings import OVERRIDES_KEY, TABLE
from .scripts.override import overridden
from .source import Source, parse_source
from .uv_project import uv_list

_NEVER = "sys_platform == 'never'"


@dataclass
class Overrides:
    by_name: dict[str, list[Source]] = field(default_factory=dict)
    own: set[str] = field(default_factory=set)  # the names that are not only in [tool.uv]
    declared: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by their owner

    @classmethod
    def of(
        cls, earlier: Sequence[str], projects: Sequence[Project], typed: Sequence[str]
    ) -> Overrides:
        """Return the earlier overrides, uv's, ours and the typed ones. The last for a name wins."""
        result = cls()
        result.add(earlier)
        for project in reversed(projects):
            result._add_uvs(uv_list(project, "override-dependencies", "numpy<2", str | dict), "")
            result._add_uvs(
                uv_list(project, "exclude-dependencies", "a", str | dict), f"; {_NEVER}"
            )
            result._declare(project)
        for project in reversed(projects):
            texts = project.table("tool", TABLE).get(OVERRIDES_KEY, [])
            if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
                example = '["nvidia-cublas>=13.3"]'
                raise BuildError(f"{OVERRIDES_KEY} in [tool.{TABLE}] must be a list: {example}.")
            result.add(texts)
        result.add(typed)
        return result

    def add(self, texts: Iterable[str], *, is_own: bool = True) -> None:
        sources = list(map(parse_source, texts))
        for source in sources:
            if not source.name:
                raise BuildError(f"the override {source.typed} has no name. Write NAME @ URL.")
            self.by_name[source.name] = [each for each in sources if each.name == source.name]
            (self.own.add if is_own else self.own.discard)(source.name)

    def cancel(self, names: Iterable[str]) -> None:
        self.add((f"{name}; {_NEVER}" for name in names), is_own=False)

    def _add_uvs(self, entries: Sequence[Any], suffix: str) -> None:
        """Add a list of uv's, in which a table has overrides for one package's requirements."""
        self.add((text + suffix for text in entries if isinstance(text, str)), is_own=False)
        for entry in (entry for entry in entries if isinstance(entry, dict)):
            owner, inner = entry.get("package", {}), Overrides()
            inner.add(f"{text}{suffix}" for text in entry.get("dependencies", ()))
            rule = {
                "version": owner.get("version", ""),
                "replacements": inner.rules["replacements"],
            }
            self.declared.setdefault(canonicalize_name(owner.get("name", "")), []).append(rule)

    def _declare(self, project: Project) -> None:
        sources = project.table("tool", "uv", "sources").items()
        at_urls = {canonicalize_name(name) for name, entry in sources if "index" not in entry}
        for entry in project.table("tool", "uv").get("dependency-metadata", []):
            texts = entry.get("requires-dist", []) if isinstance(entry, dict) else [""]
            if len(requirements_among(texts)) < len(texts) or "name" not in entry:
                raise BuildError(
                    "each [[tool.uv.dependency-metadata]] needs a name, and valid requires-dist."
                )
            name = canonicalize_name(entry["name"])
            version = "" if name in at_urls else str(entry.get("version", ""))  # as in uv
            self.declared.setdefault(name, []).append({"version": version, "requirements": texts})

    @property
    def in_force(self) -> list[Source]:
        """The overrides that ask for something here, and do not just cancel a requirement."""
        sources = (source for sources in self.by_name.values() for source in sources)
        return [source for source in sources if marker_holds(source.marker)]

    @property
    def rules(self) -> Mapping[str, Any]:
        """The overrides as plain data, for `overridden`."""
        replacements = {
            name: [(each.requirement, each.marker) for each in sources]
            for name, sources in self.by_name.items()
        }
        return {"replacements": replacements, "declared": self.declared}

    def in_place_of(self, source: Source) -> list[Source]:
        """Return what is asked for in place of a source. A version does not replace a URL."""
        if source.name not in self.by_name:
            return [source]
        return [
            source
            if source.url and not each.url
            else replace(each, marker=source.marker, extras=each.extras or source.extras)
            for each in self.in_force
            if each.name == source.name
        ]

    def applied(self, owner: str, version: str, texts: Iterable[str]) -> list[Requirement]:
        is_plain = not (self.by_name or self.declared)
        return requirements_among(
            texts if is_plain else overridden(owner, version, texts, self.rules)
        )
