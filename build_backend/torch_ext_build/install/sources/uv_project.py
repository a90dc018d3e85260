"""Reads from a project's [tool.uv] where its dependencies come from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ...spec.pyproject import Project, marker_holds, requirements_among


def pinned_sources(project: Project) -> dict[str, str]:
    """Return [tool.uv.sources] as pip URLs, by package. Index and workspace entries are skipped."""
    urls = {}
    for name, entry in _source_entries(project):
        ref = next((f"@{entry[key]}" for key in ("rev", "tag", "branch") if key in entry), "")
        inner = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        if "git" in entry:
            urls[name] = f"git+{str(entry['git']).removeprefix('git+')}{ref}{inner}"
        elif "url" in entry:
            urls[name] = f"{entry['url']}{inner}"
        elif "path" in entry:
            urls[name] = (project.root / str(entry["path"])).resolve().as_uri()
    return urls


def editable_sources(project: Project) -> set[str]:
    return {name for name, e in _source_entries(project) if "path" in e and e.get("editable")}


def pinned_indexes(project: Project) -> dict[str, str]:
    """Return the name of the index that each package is tied to, if any."""
    return {name: str(e["index"]) for name, e in _source_entries(project) if "index" in e}


def conditional_indexes(project: Project) -> set[str]:
    """Return the packages whose index depends on the extra or the group that is installed."""
    return {
        canonicalize_name(name)
        for name, given in project.table("tool", "uv", "sources").items()
        if isinstance(given, list) and len({str(entry.get("index")) for entry in given}) > 1
        if any(entry.keys() & {"extra", "group"} for entry in given)
    }


def _source_entries(project: Project) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, given in project.table("tool", "uv", "sources").items():
        entries = given if isinstance(given, list) else [given]
        if not all(isinstance(entry, dict) for entry in entries):
            example = f'{name} = {{ git = "URL", rev = "COMMIT" }}'
            raise BuildError(f"{name} in [tool.uv.sources] must be a table, as in {example}.")
        applying = (entry for entry in entries if marker_holds(str(entry.get("marker", ""))))
        if entry := next(applying, None):
            yield canonicalize_name(name), entry


def unisolated_packages(project: Project) -> dict[str, str]:
    """Return the packages in no-build-isolation-package, each with the project's requirement on it.

    That is the first requirement whose marker holds, or else the first, or else the bare name.
    """
    names = project.table("tool", "uv").get("no-build-isolation-package", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BuildError('no-build-isolation-package in [tool.uv] must be a list, as in ["apex"].')
    groups = [
        project.dependencies,
        *project.table("project", "optional-dependencies").values(),
        *project.table("dependency-groups").values(),
    ]
    texts = (t for group in groups if isinstance(group, list) for t in group if isinstance(t, str))
    asked: dict[str, str] = {}
    for requirement in requirements_among(texts):
        name = canonicalize_name(requirement.name)
        if name not in asked or marker_holds(str(requirement.marker or "")) > _applies(asked[name]):
            asked[name] = str(requirement)
    return {name: asked.get(name, name) for name in map(canonicalize_name, names)}


def _applies(text: str) -> bool:
    return marker_holds(text.partition(";")[2])
