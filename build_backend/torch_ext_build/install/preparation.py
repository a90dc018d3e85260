"""Completes what a command is asked for, once the target is known: indexes, overrides, the lock."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log, warn
from ..probe.pins import parse_version
from ..spec.pyproject import load_project, marker_holds
from .sources.indexes import Routes, index_variables
from .sources.lock import Lock, read_lock
from .sources.overrides import Overrides
from .sources.package import Package
from .sources.source import Source
from .sources.uv_lock import locked_names
from .sources.uv_project import uv_list
from .sources.wanted import LockRequest, Wanted
from .workspace import OF_TORCH, Workspace


def prepare(workspace: Workspace, wanted: Wanted, *, is_repair: bool = False) -> None:
    """Give the workspace its indexes and overrides, and turn a lock into sources."""
    if wanted.selection and not wanted.takes_selection:
        raise BuildError(
            "--extra and --group select from a lock or a project. Add -r uv.lock or "
            "-r pyproject.toml. For a folder's own extra, write '.[NAME]'."
        )
    project, prefix = wanted.projects[0], Path(workspace.python.executable).parents[1]
    variables = index_variables(project, prefix, wanted.index_options)
    workspace.environ = {**workspace.environ, **variables}
    workspace.routes = Routes.of(project, wanted.index_options)
    workspace.overrides = Overrides.of(wanted.earlier_overrides, wanted.projects, wanted.overrides)
    wanted.sources = [
        new
        for source in wanted.sources
        if source.name not in wanted.left_out
        for new in _overridden(workspace, wanted, source)
    ]
    workspace.named.update(() if is_repair else (source.name for source in wanted.sources))
    if wanted.lock_request:
        _add_lock(workspace, wanted, wanted.lock_request)
    for each in () if wanted.lock and wanted.no_deps else wanted.projects:
        wanted.constraints += uv_list(each, "constraint-dependencies", "numpy<2")
    workspace.overrides.cancel(wanted.left_out - workspace.protected.keys())
    if workspace.resolves:
        _add_overridden(workspace, wanted)


def _overridden(workspace: Workspace, wanted: Wanted, source: Source) -> list[Source]:
    """Apply the overrides to a source. On the command line, only --override outdoes one."""
    if source in wanted.typed:
        return Overrides.of((), (), wanted.overrides).in_place_of(source)
    return workspace.overrides.in_place_of(source)


def _add_lock(workspace: Workspace, wanted: Wanted, request: LockRequest) -> None:
    """Add the lock's packages as sources, apart from torch and what belongs to it."""
    everything = request.roots is not None and not wanted.selection
    lock = read_lock(
        request.path,
        workspace.python,
        wanted.selection,
        request.member,
        everything=everything,
        is_portable=bool(workspace.sysroot),
    )
    names = _chosen(lock, request, wanted, workspace.overrides.by_name)
    typed = {source.name for source in wanted.sources if source.url or source.specifier}
    folders = (s.path for s in wanted.sources if s.path and s.path.is_dir() and not s.name)
    typed |= {each.name for each in (Package(f, None) for f in folders) if each.has_known_name}
    skipped = wanted.left_out | typed | _of_another_torch(workspace, lock, wanted)
    skipped |= _newly_overridden(workspace, lock, wanted, names)
    workspace.named |= names - skipped
    for name in sorted(names.intersection(workspace.protected) - skipped - {"torch"}):
        if parse_version(lock.packages[name].version) != parse_version(workspace.protected[name]):
            warn(
                f"{lock.path.name} has {name} {lock.packages[name].version}. The target's "
                f"{workspace.protected[name]} is torch's, and stays. --override changes it"
            )
    skipped |= workspace.protected.keys()
    unusable = {n for n, each in lock.packages.items() if not (each.files or each.source.url)}
    for name in sorted(unusable & names - skipped):
        raise BuildError(
            f"{lock.path} has no file of {name} {lock.packages[name].version} for this Python and "
            f"system. Lock another version, or pass --no-install-package {name}."
        )
    skipped |= unusable
    wanted.lock = replace(
        lock, packages={n: p for n, p in lock.packages.items() if n not in skipped}
    )
    if not wanted.sources:  # so an image's pins, which uv would not see, do not count either
        wanted.no_deps = True
        workspace.environ = {**workspace.environ, "PIP_CONSTRAINT": os.devnull}
    files = {name: each.files for name, each in wanted.lock.packages.items() if each.files}
    workspace.routes.lock(files, load_project(lock.path.parent))
    for name, locked in wanted.lock.packages.items():
        if locked.files and not wanted.no_deps:
            wanted.constraints.append(locked.source.line)
        if name in names:
            editable = locked.source.editable and workspace.installs
            wanted.sources.append(replace(locked.source, editable=editable))
    log(f"{len(names - skipped)} packages are taken from {lock.path}")


def _chosen(
    lock: Lock, request: LockRequest, wanted: Wanted, overridden: Collection[str]
) -> set[str]:
    """Return the names to take from a lock. A bare name among the sources becomes one of them."""
    known = locked_names(lock.path) if lock.graph else lock.packages.keys()
    bare = [s for s in wanted.sources if s.name in known and not (s.url or s.specifier)]
    # pip sees to an extra, which the lock may lack.
    wanted.sources = [source for source in wanted.sources if source not in bare or source.extras]
    roots = [root for root in (*(request.roots or ()), *bare) if marker_holds(root.marker)]
    needed = {root.name for root in roots if root in bare or not wanted.selection}
    needed -= {*lock.packages, *wanted.left_out, *overridden, "torch"}
    for name in sorted(needed.intersection(known)):
        raise BuildError(
            f"{lock.path} has {name} only for another platform, extra or group. Choose "
            f"with --extra or --group, or pass --no-install-package {name}."
        )
    if request.roots is None or not lock.graph:
        return set(lock.packages)
    roots = [root for root in roots if root.name in lock.packages]
    return {root.name for root in roots} if wanted.no_deps else lock.graph.closure(roots)


def _of_another_torch(workspace: Workspace, lock: Lock, wanted: Wanted) -> set[str]:
    """Explain a lock whose torch is not the target's, and return the names that belong to that."""
    installed, locked = workspace.installed.get("torch"), lock.packages.get("torch")
    version = (installed and installed.version) or workspace.torch.version
    if not locked or parse_version(locked.version) == parse_version(version):
        return set()
    if "torch" not in wanted.left_out:
        warn(
            f"{lock.path.name} has torch {locked.version}, and the target has {version}. That one "
            "stays, with its own triton and NVIDIA libraries, and everything is built for it. To "
            "follow the lock, change torch first. --no-install-package torch ends this warning"
        )
    overridden = {source.name for source in workspace.overrides.in_force}
    return set(filter(OF_TORCH.fullmatch, lock.packages)) - overridden


def _newly_overridden(
    workspace: Workspace, lock: Lock, wanted: Wanted, chosen: set[str]
) -> set[str]:
    """Return the locked packages that our overrides, of which the lock knows nothing, rule out."""
    names = set()
    for name in workspace.overrides.own.intersection(lock.packages):
        asked = [source for source in workspace.overrides.in_force if source.name == name]
        if not asked or not all(_is_met(source, lock.packages[name].version) for source in asked):
            names.add(name)
            wanted.sources += asked * (name in chosen)
    return names


def _add_overridden(workspace: Workspace, wanted: Wanted) -> None:
    """Ask for each override that an installed package does not meet. torch's pins change so."""
    names = {source.name for source in wanted.sources}
    for source in workspace.overrides.in_force:
        old = workspace.installed.get(source.name)
        is_own, is_library = source.name in workspace.overrides.own, OF_TORCH.fullmatch(source.name)
        is_unmet = old and (is_own or is_library) and not _is_met(source, old.version)
        # An image's torch may take its libraries from the system.
        is_new = not old and is_own and is_library and workspace.torch.cuda
        if (is_unmet or is_new) and source.name not in names:
            wanted.sources.append(source)


def _is_met(source: Source, version: str) -> bool:
    return not source.url and source.accepts(version)
