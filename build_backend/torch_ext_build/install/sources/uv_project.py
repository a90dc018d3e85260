"""Reads from a project's pyproject.toml what it needs, and where uv would take that from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from types import UnionType
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ...probe.installers.files import read_toml
from ...probe.tools import require_package
from ...spec.pyproject import Project, load_project, marker_holds, requirements_among


@dataclass(frozen=True)
class Selection:
    """The extras and dependency groups that the user has named."""

    extras: Sequence[str] = ()
    groups: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.extras or self.groups)

    def names(self, entry: dict[str, Any]) -> bool:
        """Whether it has the extra or the group on which an entry of [tool.uv.sources] depends."""
        pairs = (("extra", self.extras), ("group", self.groups))
        return any(canonicalize_name(str(entry.get(key, ""))) in names for key, names in pairs)


def selected_requirements(project: Project, selection: Selection) -> list[str]:
    """Return a project's dependencies, with those of the selected extras and groups."""
    keys = {"dependencies", *(["optional-dependencies"] if selection.extras else [])}
    if keys.intersection(project.table("project").get("dynamic", ())) or not (
        project.table("project") or selection.groups
    ):
        raise BuildError(
            f"{project.root}/pyproject.toml does not list its dependencies, so only its backend "
            "knows them. Name the folder to install it with them, or use its lock with -r."
        )
    given = project.table("project", "optional-dependencies")
    extras = {canonicalize_name(name): texts for name, texts in given.items()}
    texts, names = list(project.dependencies), list(selection.extras)
    if selection.groups:
        require_package("packaging", "26.1")
        from packaging.dependency_groups import resolve_dependency_groups

        try:
            texts += resolve_dependency_groups(
                project.table("dependency-groups"), *selection.groups
            )
        except Exception as error:
            cause = getattr(error, "exceptions", [error])[0]
            raise BuildError(f"--group fails for {project.root}/pyproject.toml: {cause}") from None
    own = canonicalize_name(project.name)
    for name in map(canonicalize_name, names):  # grows as it goes: an extra may name others
        if name not in extras:
            known = ", ".join(extras) or "none"
            raise BuildError(f"{project.name} has no extra {name}. Its extras are: {known}.")
        inner = [r for r in requirements_among(extras[name]) if canonicalize_name(r.name) == own]
        names += {extra for requirement in inner for extra in requirement.extras} - {*names}
        texts += [t for t in extras[name] if not set(requirements_among([t])) & {*inner}]
    return texts


@dataclass(frozen=True)
class UvSources:
    """A project's [tool.uv.sources], for the selected extras and groups."""

    project: Project
    selection: Selection

    def entries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each package with its entry, which is empty if an extra would have to decide."""
        for name, given in self.project.table("tool", "uv", "sources").items():
            entries = given if isinstance(given, list) else [given]
            if not all(isinstance(entry, dict) for entry in entries):
                example = f'{name} = {{ git = "URL", rev = "COMMIT" }}'
                raise BuildError(f"{name} in [tool.uv.sources] must be a table, as in {example}.")
            entries = [entry for entry in entries if marker_holds(str(entry.get("marker", "")))]
            plain = [entry for entry in entries if not entry.keys() & {"extra", "group"}]
            fitting = [*filter(self.selection.names, entries)] or plain[:1] or entries
            places = [
                {k: v for k, v in entry.items() if k not in ("extra", "group", "marker")}
                for entry in fitting
            ]
            if places:
                yield (
                    canonicalize_name(name),
                    places[0] if all(p == places[0] for p in places) else {},
                )

    def url_of(self, entry: dict[str, Any]) -> str:
        """Return an entry as a pip URL, or "" for an index or a workspace."""
        ref = f"@{ref_of(entry)}" if ref_of(entry) else ""
        inner = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        if "git" in entry:
            return f"git+{str(entry['git']).removeprefix('git+')}{ref}{inner}"
        if "path" in entry:
            return (self.project.root / str(entry["path"])).resolve().as_uri()
        return f"{entry['url']}{inner}" if "url" in entry else ""


def ref_of(entry: dict[str, Any]) -> str:
    return next((str(entry[key]) for key in ("rev", "tag", "branch") if key in entry), "")


def uv_list(project: Project, key: str, example: str, kinds: type | UnionType = str) -> list[Any]:
    """Return a list from [tool.uv], whose entries must be of these kinds."""
    texts = project.table("tool", "uv").get(key, [])
    if not isinstance(texts, list) or not all(isinstance(text, kinds) for text in texts):
        raise BuildError(f'{key} in [tool.uv] must be a list, as in ["{example}"].')
    return texts


def unisolated_packages(project: Project) -> dict[str, str]:
    """Return the packages in no-build-isolation-package, each with the project's requirement on it.

    That is the first requirement whose marker holds, or else the first, or else the bare name.
    """
    names = uv_list(project, "no-build-isolation-package", "apex")
    asked: dict[str, str] = {}
    for requirement in all_requirements(project):
        name = canonicalize_name(requirement.name)
        if name not in asked or marker_holds(str(requirement.marker or "")) > _applies(asked[name]):
            asked[name] = str(requirement)
    return {name: asked.get(name, name) for name in map(canonicalize_name, names)}


def _applies(text: str) -> bool:
    return marker_holds(text.partition(";")[2])


def uv_root(project: Project) -> Project:
    """Return the project whose settings uv reads here: the nearest one, or its workspace's root."""
    found = (
        f
        for f in (project.root, *project.root.parents)
        if any(map(os.path.isfile, (f / "pyproject.toml", f / "uv.toml")))
    )
    nearest = next(found, project.root)
    for folder in nearest.parents:
        table = read_toml(folder / "pyproject.toml", "tool", "uv", "workspace")
        place = str(nearest.relative_to(folder))
        is_member, is_excluded = (
            any(fnmatch(place, os.path.normpath(str(each))) for each in table.get(key, ()))
            for key in ("members", "exclude")
        )
        if is_member and not is_excluded:
            return load_project(folder)
    return (
        project
        if nearest == project.root
        else Project(nearest, read_toml(nearest / "pyproject.toml"))
    )


def workspace_of(project: Project) -> Project:
    """Return the root of the uv workspace that a project is a member of, or else the project."""
    return uv_root(project) if project.pyproject else project


def all_requirements(project: Project) -> list[Requirement]:
    """Return a project's dependencies, with those of all its extras and groups."""
    groups = [
        project.dependencies,
        *project.table("project", "optional-dependencies").values(),
        *project.table("dependency-groups").values(),
    ]
    return requirements_among(
        t for group in groups if isinstance(group, list) for t in group if isinstance(t, str)
    )
