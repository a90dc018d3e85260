"""`torch-ext-build install`: builds what must be built, and installs it beside torch."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from ..builder.request import Request
from ..install.apply.installation import Installation, finish_interrupted
from ..install.outcome import FAILED, table
from ..install.preparation import prepare
from ..spec.pyproject import Project
from .stack_options import open_workspace, read_stack, use_targets_markers


def run(arguments: argparse.Namespace) -> int:
    request = Request.from_command(arguments.config, Path.cwd())
    project = request.project
    request = replace(request, project=Project(project.root, {}))  # it is not what is built
    use_targets_markers(request)
    wanted = read_stack(arguments, project)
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
