"""`torch-ext-build install`: builds what must be built, and installs it beside torch."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from .._util.errors import BuildError
from .._util.log import log
from ..builder.request import Request
from ..install.apply.installation import Installation, finish_interrupted
from ..install.outcome import FAILED, table
from ..install.preparation import prepare
from ..install.sources.source import Source, editable_source, parse_source
from ..install.sources.uv_lock import locked_names
from ..install.sources.uv_project import (
    Selection,
    UvSources,
    selected_requirements,
    unisolated_packages,
)
from ..install.sources.wanted import Wanted, lock_of
from ..spec.packages import load_package_settings
from ..spec.pyproject import Project
from .stack_options import (
    add_build_options,
    add_sources,
    open_workspace,
    read_sources,
    use_targets_markers,
)


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("install", help="build and install packages, keeping this torch")
    add_sources(parser)
    parser.add_argument(
        "-e", "--editable", action="append", default=[], metavar="FOLDER", help="install in place"
    )
    parser.add_argument("--dry-run", action="store_true", help="only show what would be done")
    add_build_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    request = Request.from_command(arguments.config, Path.cwd())
    project = request.project
    request = replace(request, project=Project(project.root, {}))  # it is not what is built
    use_targets_markers(request)
    names = {
        *load_package_settings(project),
        *_with_sources(project),
        *unisolated_packages(project),
    }
    wanted = read_sources(arguments, project, names)
    wanted.sources += map(editable_source, arguments.editable)
    _add_project(
        wanted,
        project,
        is_all=not (arguments.sources or arguments.requirement or arguments.editable),
    )
    with open_workspace(arguments, request, wanted) as workspace:
        finish_interrupted(workspace, dry_run=arguments.dry_run)
        prepare(workspace, wanted)
        with Installation(workspace, wanted, dry_run=arguments.dry_run) as installation:
            outcomes = installation.prepare()
            failures = sum(outcome.result == FAILED for outcome in outcomes)
            count = 0 if failures or arguments.dry_run else installation.install()
    if outcomes and (failures or arguments.dry_run or arguments.verbosity >= 0):
        print(table(outcomes, dry_run=arguments.dry_run), flush=True)
    if failures:
        kept = "" if arguments.dry_run else " Nothing was installed."
        raise BuildError(f"{failures} of {len(outcomes)} packages failed.{kept}")
    if not arguments.dry_run:
        what = f"installed {count} package{'s' * (count != 1)}" if count else "nothing to install"
        log(f"{what} for torch {workspace.torch.version} in {workspace.python.executable}")
    return 0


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
