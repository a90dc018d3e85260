"""`torch-ext-build wheel`: builds unmodified projects, each with its own backend."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.files import make_output_folder, read_text
from .._util.log import PREFIX
from ..builder.request import Request
from ..install.apply.installation import Installation
from ..install.outcome import BUILT, FAILED, Outcome, table
from ..install.preparation import prepare
from ..install.sources.package import Package
from ..install.sources.sdist import unpack_sdist
from ..install.sources.source import Source
from ..install.sources.wanted import Wanted
from ..install.wheels import checks
from ..install.wheels.builds import Builds
from ..install.wheels.package_build import PackageBuild
from ..install.workspace import Workspace
from ..spec.pyproject import Project, load_project
from ..spec.settings import TABLE
from .stack_options import open_workspace, read_sources, use_targets_markers
from .targets import choices_of, for_target, use_platform


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.sources or arguments.requirement):
        raise BuildError(
            "nothing to build. Name sources or -r FILE, as in: torch-ext-build wheel ."
        )
    if len(choices := choices_of(arguments)) > 1:
        raise BuildError("`wheel` builds for one target. For several, use `wheelhouse`.")
    here = project = Project(Path.cwd(), {})
    try:
        project = load_project(here.root)
    except BuildError:  # It only adds pins and settings, so an unrelated one may be broken.
        if TABLE in read_text(here.root / "pyproject.toml"):
            raise
    if "workers" in project.table("tool", TABLE):  # which is about this machine, and no project
        prefix = Request.from_command(arguments.config, project).settings.worker_prefix
        arguments.config = {**arguments.config, "torch.workers": shlex.join(prefix) or "off"}
    request = Request.from_command(arguments.config, here)
    for choice in choices:
        request = for_target(arguments, choice, request, read_sources(arguments, project, names=()))
    use_targets_markers(request)
    wanted = read_sources(arguments, project, names=())
    with open_workspace(arguments, request, wanted, for_wheel=True) as workspace:
        if arguments.platform:
            use_platform(workspace)
        only = wanted.sources[0] if len(wanted.sources) == 1 and not arguments.requirement else None
        if only and only.path and not only.path.name.endswith(".whl"):
            if wanted.index_options or wanted.selection:
                prepare(workspace, wanted)
            outcomes = [_build_path(workspace, only, only.path, arguments.output.absolute())]
        else:
            outcomes = _build_all(workspace, wanted, arguments.output)
    for wheel in (each.wheel for each in outcomes if each.wheel and each.result != FAILED):
        print(arguments.output / wheel.name, flush=True)
    failures = [outcome for outcome in outcomes if outcome.result == FAILED]
    if len(outcomes) > 1 and (failures or arguments.verbosity >= 0):
        print(table(outcomes, dry_run=False), file=sys.stderr)
    if failures and len(outcomes) > 1:
        raise BuildError(f"{len(failures)} of {len(outcomes)} packages failed.")
    if failures:
        if failures[0].log:  # first, so that the cure comes last
            print(f"{PREFIX}the log is {failures[0].log}", file=sys.stderr)
        raise BuildError(failures[0].reason)
    return 0


def _build_path(workspace: Workspace, source: Source, path: Path, output: Path) -> Outcome:
    """Build one folder or sdist, which needs no index and no resolving."""
    if path.is_dir():
        package = Package(path, None)
    else:
        path = Path(source.typed) if os.path.isfile(source.typed) else path  # for messages
        root = unpack_sdist(path, workspace.scratch / "source")
        package = Package(root / source.subdirectory, root, path.name)
    package.require_project(source.typed)
    if any(map(workspace.edits_of, workspace.packages)):
        package = Builds(workspace).with_edits(package)
    outcome = Outcome(package.label, "", BUILT, source.typed)
    try:
        with workspace.progress.task(package.label, "building") as task:
            make_output_folder(output)
            outcome.wheel = PackageBuild(workspace, package, is_alone=True).wheel_alone()
            checks.deliver(outcome.wheel, output)
            task.outcome = "built"
    except BuildError as error:
        return replace(outcome, result=FAILED, reason=str(error), log=task.log)
    return outcome


def _build_all(workspace: Workspace, wanted: Wanted, output: Path) -> list[Outcome]:
    make_output_folder(output)
    workspace.config = {**workspace.config, "torch.python": str(workspace.python.executable)}
    wanted.sources = [replace(source, editable=False) for source in wanted.sources]
    prepare(workspace, wanted)
    outcomes = Installation(workspace, wanted).prepare()
    for wheel in (each.wheel for each in outcomes if each.wheel and each.result != FAILED):
        checks.deliver(wheel, output)
    return outcomes
