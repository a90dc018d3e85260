"""`torch-ext-build repair`: rebuilds each installed distribution that does not fit this torch."""

from __future__ import annotations

import argparse
import select
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from .._util.redact import redact
from ..builder.request import Request
from ..install.apply.installation import Installation, finish_interrupted
from ..install.outcome import FAILED, Outcome, table
from ..install.preparation import prepare
from ..install.repair import Broken, earlier_overrides, find_broken
from ..install.sources.wanted import Wanted
from ..spec.pyproject import Project
from .check import EXIT_DOES_NOT_FIT
from .stack_options import open_workspace, use_targets_markers


def run(arguments: argparse.Namespace) -> int:
    request = Request.from_command(arguments.config, Path.cwd())
    project = request.project
    request = replace(request, project=Project(project.root, {}))
    use_targets_markers(request)
    (wanted := Wanted(overrides=arguments.override)).follow(project)
    with open_workspace(arguments, request, wanted) as workspace:
        finish_interrupted(workspace, dry_run=arguments.dry_run)
        broken = find_broken(workspace)
    where = f"torch {workspace.torch.version} in {workspace.python.executable}"
    if not broken:
        log(f"everything fits {where}")
        return 0
    print(_listing(broken, where), flush=True)
    wanted.sources = [each.source for each in broken if each.source]
    if arguments.dry_run:
        return 0
    if not wanted.sources or not (arguments.yes or _is_confirmed(len(wanted.sources))):
        return EXIT_DOES_NOT_FIT

    with open_workspace(arguments, request, wanted) as workspace:
        wanted.earlier_overrides = earlier_overrides(workspace, broken)
        prepare(workspace, wanted, is_repair=True)
        names = [each.name for each in broken if each.source]
        with Installation(workspace, wanted, broken=names) as installation:
            outcomes = installation.prepare()
            installation.install()
    outcomes += [Outcome(b.name, b.version, FAILED, "", b.obstacle) for b in broken if not b.source]
    failures = sum(outcome.result == FAILED for outcome in outcomes)
    if failures or arguments.verbosity >= 0:
        print(table(outcomes, dry_run=False), flush=True)
    log(
        f"{failures} could not be repaired, and stay as they were"
        if failures
        else f"everything fits {where}"
    )
    return EXIT_DOES_NOT_FIT if failures else 0


def _listing(broken: Sequence[Broken], where: str) -> str:
    lines = [f"These do not fit {where}:"]
    for each in broken:
        lines += [f"  {each.name} {each.version}".rstrip(), f"    {each.reason}"]
        if each.source and each.recipe:
            settings = [f"-C torch.{key}={value}" for key, value in each.recipe.settings.items()]
            variables = [f"{name}={value}" for name, value in each.recipe.variables.items()]
            using = f", with {' '.join([*variables, *settings])}" if settings or variables else ""
            lines.append(f"    to be rebuilt from {each.source.typed}{using}")
            if each.recipe.patches:
                lines.append(f"    with the patches {', '.join(each.recipe.patches)}")
            if each.recipe.kernels:
                lines.append(f"    with the kernels {each.recipe.kernels}")
            if withheld := each.recipe.withheld_variables:
                lines.append(f"    it had {', '.join(withheld)}, whose values are not stored")
        else:
            lines.append(f"    cannot be rebuilt: {each.obstacle}")
    return redact("\n".join(lines))


def _is_confirmed(count: int) -> bool:
    """Ask whether to rebuild. Raises BuildError if standard input gives no answer."""
    print(f"Rebuild {count} package{'s' * (count > 1)}? [y/N] ", end="", flush=True)
    # A pipe that nobody writes to would never answer.
    has_answer = sys.stdin and (sys.stdin.isatty() or select.select([sys.stdin], [], [], 5)[0])
    if not (answer := sys.stdin.readline() if has_answer else ""):
        print()
        raise BuildError("there is nobody to ask. Pass --yes.")
    return answer.strip().lower() in ("y", "yes")
