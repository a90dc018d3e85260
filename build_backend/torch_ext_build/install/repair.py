"""Finds the distributions that no longer fit the target's torch, and the source of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..wheel.files import installed_binaries
from .resolve.freshness import incompatibility, installed_incompatibility, unknown_origin
from .sources.installed import Installed, installed_in, origin_url
from .sources.receipt import Recipe
from .sources.source import Source, parse_source
from .workspace import OF_TORCH, Workspace

_NAME_IT = "Name its source: torch-ext-build install SOURCE"


@dataclass(frozen=True)
class Broken:
    """An installed distribution, or a stray binary, that does not fit the target's torch."""

    name: str
    version: str
    reason: str
    source: Source | None
    obstacle: str = ""  # why there is no source
    recipe: Recipe | None = None


def find_broken(workspace: Workspace) -> list[Broken]:
    found = []
    owned = {path for each in workspace.installed.values() for path in each.binaries.values()}
    for each in workspace.installed.values():
        if each.name in workspace.protected:
            continue
        if reason := installed_incompatibility(workspace, each):
            source = _source_of(workspace, each)
            if isinstance(source, Source):
                patches, kernels = workspace.patches_of(each.name), workspace.kernels_of(each.name)
                recipe = replace(each.recipe, patches=patches, kernels=str(kernels or ""))
                found.append(Broken(each.name, each.version, reason, source, "", recipe))
            else:
                found.append(Broken(each.name, each.version, reason, None, source))
    for name, path in installed_binaries(workspace.python).items():
        if path not in owned and (reason := incompatibility(workspace, {name: path}, "")):
            obstacle = f"no installed distribution lists {path}. Remove it, or build it again."
            found.append(Broken(name, "", reason, None, obstacle))
    return found


def earlier_overrides(workspace: Workspace, broken: Iterable[Broken]) -> list[str]:
    """Return the overrides of the broken builds, apart from those for another CUDA's libraries."""
    present = installed_in(workspace.python.sys_path)
    texts = {text for each in broken if each.recipe for text in each.recipe.overrides}
    names = {text: parse_source(text).name for text in sorted(texts)}
    return [text for text, name in names.items() if name in present or not OF_TORCH.fullmatch(name)]


def _source_of(workspace: Workspace, installed: Installed) -> Source | str:
    """Return the source to rebuild a distribution from, or else the reason why there is none."""
    name, origin = installed.name, installed.origin
    listed = workspace.packages.get(name)
    listed = listed if listed and listed.is_extension else None
    if installed.text("INSTALLER").strip() in ("conda", "debian", "rpm"):
        return f"{installed.text('INSTALLER').strip()} has installed it. Update it there."
    if origin and not origin["url"].endswith(".whl"):
        if installed.folder and not installed.folder.exists():
            return f"its source, {installed.folder}, is gone. {_NAME_IT}"
        url = origin_url(origin)
        return Source(url, name, url=url, editable=installed.is_editable)
    if (patches := installed.wheel_command.get("patches")) and not workspace.patches_of(name):
        return f"it was built with {', '.join(patches)}. Run this where its `patches` are set."
    made_from = str(installed.wheel_command.get("source", ""))
    if "://" in made_from:
        return replace(parse_source(made_from), name=name)
    if "==" in made_from:
        return unknown_origin(installed) or replace(parse_source(made_from), name=name)
    # Never fall back on an index here: the package of that name may be someone else's.
    if made_from:
        what = "some folder" if made_from == "." else made_from
        return f"its wheel was built from {what}, whose place is not known. {_NAME_IT}"
    if origin and not listed:
        return f"the source of its wheel, {origin['url']}, is not known. {_NAME_IT}"
    if listed and listed.source:
        return f"its commit of {listed.source} is not known. {_NAME_IT}"
    version = installed.version.partition("+")[0]
    source = Source(f"{name}=={version}", name, specifier=f"=={version}")
    return unknown_origin(installed) or source
