"""Where projects and locks say that packages come from."""

from __future__ import annotations

from dataclasses import dataclass, field

from packaging.utils import canonicalize_name

from ..sources.source import Source
from ..sources.uv_lock import locked_requirement, with_locked_commit
from ..sources.uv_project import UvSources, all_requirements, unisolated_packages
from ..sources.wanted import Wanted, lock_of
from ..workspace import Workspace


@dataclass
class Origins:
    pins: dict[str, Source] = field(default_factory=dict)  # the packages that are at URLs
    unknown: dict[str, str] = field(default_factory=dict)  # no index may supply these, and why

    @classmethod
    def of(cls, workspace: Workspace, wanted: Wanted, *, is_repair: bool) -> Origins:
        """Read the lock and each [tool.uv.sources], and give the workspace their indexes.

        The first to name a package decides. In `repair`, a package stays at its own URL.
        """
        origins, routes = cls(), workspace.routes
        taken = {*workspace.protected, *(s.name for s in wanted.sources if s.url)}
        taken |= {source.name for source in workspace.overrides.in_force if source.url}
        for name, locked in wanted.lock.packages.items() if wanted.lock else ():
            if name not in taken and locked.source.url:
                origins.pins[name] = locked.source
            taken.add(name)
        for project in wanted.all_projects():
            workspace.extensions.update(() if is_repair else unisolated_packages(project))
            sources = UvSources(project, wanted.selection)
            for name, entry in (pair for pair in sources.entries() if pair[0] not in taken):
                taken.add(name)
                if "index" in entry:
                    routes.tie(name, str(entry["index"]), project)
                elif not sources.url_of(entry):
                    origins.unknown[name] = _why_unknown(name, is_member="workspace" in entry)
                elif not is_repair:
                    url = sources.url_of(with_locked_commit(lock_of(project), name, entry))
                    editable = workspace.installs and "path" in entry and entry.get("editable")
                    origins.pins[name] = Source(url, name, url=url, editable=bool(editable))
            for needed in () if is_repair else all_requirements(project):
                is_free = canonicalize_name(needed.name) not in {
                    *taken,
                    *workspace.overrides.by_name,
                }
                if (
                    is_free
                    and needed.url
                    and (pinned := locked_requirement(lock_of(project), needed))
                ):
                    workspace.overrides.add([pinned], is_own=False)
        return origins


def _why_unknown(name: str, *, is_member: bool) -> str:
    if is_member:
        return f"{name} is a member of a uv workspace. Install with -r uv.lock, or name its folder."
    return f"the source of {name} depends on an extra or a group. Choose with --extra or --group."
