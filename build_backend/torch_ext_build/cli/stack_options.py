"""What the commands that build share: their sources and their workspace."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from .._util.errors import BuildError
from ..builder.request import Request
from ..builder.workers import build_folder
from ..install.progress import Progress
from ..install.sources.requirements_file import read_file
from ..install.sources.source import Source, editable_source, parse_source
from ..install.sources.uv_lock import locked_names
from ..install.sources.uv_project import (
    Selection,
    UvSources,
    selected_requirements,
    unisolated_packages,
)
from ..install.sources.wanted import Wanted, lock_of
from ..install.workspace import Workspace
from ..probe.installers.files import as_url
from ..spec.packages import load_package_settings
from ..spec.pyproject import TARGET_VERSION, Project
from ..spec.settings import CONFIG_PREFIX, chosen_settings
from .parser import INDEX_OPTIONS


def use_targets_markers(request: Request) -> None:
    """Make requirements' markers count for the target's Python, and not for the command's."""
    with contextlib.suppress(BuildError):  # what needs the target will say so
        TARGET_VERSION.set(request.locator.target.interpreter.version)


def read_sources(arguments: argparse.Namespace, project: Project, names: Collection[str]) -> Wanted:
    """Return what is asked for. `names` are the bare words that stand for packages."""
    wanted = Wanted(
        [parse_source(text, names=names) for text in arguments.sources],
        overrides=arguments.override,
        resolver_options=["--pre"] * arguments.pre,
        selection=Selection(_names(arguments.extra), _names(arguments.group)),
        left_out={*_names(arguments.no_install_package)},
        no_deps=arguments.no_deps,
    )
    wanted.typed = list(wanted.sources)
    for option in (names[-1] for names in INDEX_OPTIONS):
        for value in getattr(arguments, option[2:].replace("-", "_")):
            is_place = option == "--find-links"
            wanted.index_options.append((option, as_url(value, Path()) if is_place else value))
    wanted.index_options += [("--no-index", "1")] * arguments.no_index
    for name in arguments.requirement:
        read_file(wanted, name)
    for name in arguments.constraint:
        read_file(wanted, name, constraints=True)
    wanted.follow(project)
    return wanted


def read_stack(arguments: argparse.Namespace, project: Project, *more_names: str) -> Wanted:
    """Return what `install` or `wheelhouse` is asked for. With no source, that is the project's."""
    names = {
        *load_package_settings(project),
        *_with_sources(project),
        *unisolated_packages(project),
    }
    wanted = read_sources(arguments, project, {*names, *more_names})
    wanted.sources += map(editable_source, arguments.editable)
    is_all = not (arguments.sources or arguments.requirement or arguments.editable)
    _add_project(wanted, project, is_all=is_all)
    return wanted


def _add_project(wanted: Wanted, project: Project, *, is_all: bool) -> None:
    """Use the current project's lock for its bare names. `is_all` asks for all its extensions."""
    lock = lock_of(project)
    bare = {source.name for source in wanted.sources if not (source.url or source.specifier)}
    if is_all and wanted.overrides and not unisolated_packages(project):
        return  # the overrides alone are asked for
    roots = _project_sources(project) if is_all else []
    if not wanted.lock_request and lock.is_file() and (is_all or bare & locked_names(lock)):
        wanted.use_lock_of(project, roots)
    elif roots and wanted.selection:
        wanted.takes_selection = True
        selected = map(parse_source, selected_requirements(project, wanted.selection))
        wanted.sources += [s for s in selected if s.name in {root.name for root in roots}]
    else:
        wanted.sources += roots


def _with_sources(project: Project) -> set[str]:
    return set(map(canonicalize_name, project.table("tool", "uv", "sources")))


def _project_sources(project: Project) -> list[Source]:
    """Return the project's no-build-isolation-package as sources.

    A package that another one's repository includes is left out.
    """
    extensions, packages = unisolated_packages(project), load_package_settings(project)
    if not extensions:
        raise BuildError(
            "nothing to install. Name sources or -r FILE, or run this in a project that lists "
            "no-build-isolation-package in [tool.uv]."
        )
    entries = UvSources(project, Selection()).entries()
    at_urls = {name for name, entry in entries if entry.keys() & {"git", "url", "path"}}
    from_repositories = extensions.keys() & at_urls & packages.keys()
    included = {name for whole in from_repositories for name in packages[whole].includes}
    return [parse_source(text) for name, text in extensions.items() if name not in included]


def _names(texts: Sequence[str]) -> list[str]:
    return [canonicalize_name(name.strip()) for text in texts for name in text.split(",")]


@contextlib.contextmanager
def open_workspace(
    arguments: argparse.Namespace,
    request: Request,
    wanted: Wanted,
    *,
    for_wheel: bool = False,
    installs: bool = True,
) -> Iterator[Workspace]:
    """Yield a command's workspace.

    For `install` and `repair`, the request's settings hold for every package. With `for_wheel`,
    each project's own settings do. `wheelhouse` is as `install`, but without `installs`.
    """
    config = dict(request.config)
    if not for_wheel:
        config |= {CONFIG_PREFIX + k: v for k, v in chosen_settings(request.settings).items()}
        config["torch.python"] = str(request.locator.target.interpreter.executable)
    packages = load_package_settings(*reversed(wanted.projects))
    progress = Progress(request.settings.cache_root, arguments.verbosity, shows_plans=for_wheel)
    with build_folder(request.settings) as scratch, progress.shown():
        isolated, no_cache = not arguments.no_isolation, getattr(arguments, "no_cache_dir", False)
        yield Workspace(
            request,
            config,
            {**request.environ, **({"PIP_NO_CACHE_DIR": "1"} if no_cache else {})},
            packages,
            progress,
            scratch,
            isolated,
            extensions={name for name in packages if packages[name].is_extension},
            rebuilds=getattr(arguments, "rebuild", False),
            resolves=not for_wheel,
            installs=installs and not for_wheel,
        )
