"""Finds the distributions that no longer fit the target's torch, and the source of each."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from ..binary.files import installed_binaries
from ..runtime.guard import STAMP_NAME
from .freshness import misfit
from .installed import Installed, Recipe, origin_url
from .sources import Source, parse_source
from .workspace import Workspace

_NAME_IT = "Name its source: torch-ext-build install SOURCE"


@dataclass(frozen=True)
class Broken:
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
        if reason := misfit(workspace, each.binaries, each.version, each.receipt):
            source = _source_of(workspace, each)
            if isinstance(source, Source):
                found.append(Broken(each.name, each.version, reason, source, "", _recipe_of(each)))
            else:
                found.append(Broken(each.name, each.version, reason, None, source))
    for name, path in installed_binaries(workspace.python).items():
        if path not in owned and (reason := misfit(workspace, {name: path}, "")):
            obstacle = f"no installed distribution lists {path}. Remove it, or build it again."
            found.append(Broken(name, "", reason, None, obstacle))
    return found


def _source_of(workspace: Workspace, installed: Installed) -> Source | str:
    """Return its source, or else why it has none."""
    name, origin = installed.name, installed.origin
    habits = workspace.habits.get(name)
    if installed.text("INSTALLER").strip() in ("conda", "debian", "rpm"):
        return f"{installed.text('INSTALLER').strip()} has installed it. Update it there."
    if origin and not origin["url"].endswith(".whl"):
        if installed.folder and not installed.folder.exists():
            return f"its source, {installed.folder}, is gone. {_NAME_IT}"
        url = origin_url(origin)
        return Source(url, name, url=url, editable=installed.is_editable)
    made_from = str(_wheel_command(installed).get("source", ""))
    if "==" in made_from or "://" in made_from:
        return replace(parse_source(made_from), name=name)
    # On an index its name may be someone else's, and a folder may have held anything.
    if made_from == "." or (origin and not habits):
        what = "a wheel of some folder" if made_from == "." else f"the wheel {origin['url']}"
        return f"it was installed from {what}, whose source is not known. {_NAME_IT}"
    if habits and habits.source:
        return f"its commit of {habits.source} is not known. {_NAME_IT}"
    version = installed.version.partition("+")[0]
    return Source(f"{name}=={version}", name, specifier=f"=={version}")


def _recipe_of(installed: Installed) -> Recipe:
    if installed.receipt:
        return installed.receipt.recipe
    settings = _wheel_command(installed).get("settings")
    return Recipe(settings if isinstance(settings, dict) else {})


def _wheel_command(installed: Installed) -> dict[str, object]:
    """Return what the stamp says of the `torch-ext-build wheel` that made it, if one did."""
    for name in (name for name in installed.file_names if Path(name).name == STAMP_NAME):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads((installed.info.parent / name).read_bytes())["wheel_command"])
    return {}
