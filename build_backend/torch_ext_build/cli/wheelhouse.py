"""`torch-ext-build wheelhouse`: a folder of wheels for each target, to install offline."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .._util.cache import cache_folder
from .._util.errors import BuildError, expected_failures
from .._util.files import make_output_folder
from .._util.lock import locked
from .._util.log import log
from .._util.redact import redact
from ..builder.request import Request
from ..install.outcome import FAILED, Outcome, table
from ..install.preparation import prepare
from ..install.targets import TargetChoice
from ..install.wheelhouse.collect import collect
from ..install.wheelhouse.folder import Folder
from ..install.wheelhouse.unchanged import record_folder
from ..probe.torch import installed_version
from ..spec.pyproject import Project
from .stack_options import open_workspace, read_stack, use_targets_markers
from .targets import choices_of, for_target, use_platform

_JSON_FORMAT = 1
_FIRST_ZIP_DATE = "315532800"  # 1980


@dataclass
class _Result:
    target: TargetChoice
    folder: Folder
    outcomes: list[Outcome] = field(default_factory=list)
    error: str = ""


def run(arguments: argparse.Namespace) -> int:
    choices = choices_of(arguments)
    request = Request.from_command(arguments.config, Path.cwd())
    read_stack(arguments, request.project, "torch")  # so that a mistyped source changes nothing
    make_output_folder(arguments.output)
    results = [_run_for(arguments, request, choice) for choice in choices]
    results = results or [_run_for(arguments, request, None)]
    if arguments.json:
        print(
            json.dumps({"format": _JSON_FORMAT, "targets": list(map(_as_json, results))}, indent=1)
        )
    if failed := [each for each in results if each.error]:
        raise BuildError("\n".join(f"{each.target}: {each.error}" for each in failed))
    return 0


def _run_for(arguments: argparse.Namespace, request: Request, made: TargetChoice | None) -> _Result:
    target = made or _current_target(request)
    words = [f"torch{target.torch}", f"cp{target.python.replace('.', '')}"]
    name = "-".join([*words, arguments.platform or f"linux_{platform.machine()}"])
    result = _Result(target, Folder(arguments.output / re.sub(r"[^\w.]", "-", name)))
    place = record_folder(cache_folder(request.settings.cache_root), result.folder.path)
    with locked(place, partial(log, important=True)):
        try:
            with expected_failures():
                result.outcomes = _fill(arguments, request, made, result.folder)
        except BuildError as error:
            result.error = str(error)
            with contextlib.suppress(BuildError, OSError):  # what is there is not ours
                result.folder.withdraw()
    if failures := sum(each.result == FAILED for each in result.outcomes):
        count, rest = f"{failures} of {len(result.outcomes)}", result.folder.new_wheels
        result.error = f"{count} packages failed. The other wheels are in {rest}."
    if result.outcomes and (failures or arguments.verbosity >= 0):
        print(f"{target}:\n{table(result.outcomes, dry_run=False)}", file=sys.stderr, flush=True)
    if not (result.error or arguments.json):
        print(result.folder.path, flush=True)
    return result


def _current_target(request: Request) -> TargetChoice:
    try:
        target, root = request.locator.locate_torch()
    except BuildError as error:
        raise BuildError(f"{error}\n  Or let a target be made, as with --torch 2.8.0") from None
    return TargetChoice(str(installed_version(root)), target.interpreter.version.rpartition(".")[0])


def _fill(
    arguments: argparse.Namespace, request: Request, made: TargetChoice | None, folder: Folder
) -> list[Outcome]:
    project = request.project
    if made:
        request = for_target(arguments, made, request, read_stack(arguments, project, "torch"))
    date = os.environ.get("SOURCE_DATE_EPOCH") or _FIRST_ZIP_DATE
    environ = {**request.environ, "SOURCE_DATE_EPOCH": date}
    request = replace(request, project=Project(project.root, {}), environ=environ)
    use_targets_markers(request)
    wanted = read_stack(arguments, project, "torch")
    wanted.sources = [replace(source, editable=False) for source in wanted.sources]
    with open_workspace(arguments, request, wanted, installs=False) as workspace:
        if arguments.platform:
            use_platform(workspace)
        prepare(workspace, wanted)
        return collect(workspace, wanted, folder)


def _as_json(result: _Result) -> dict[str, object]:
    packages = [
        {
            "name": each.name,
            "version": each.version,
            "state": each.result,
            "reason": redact(each.reason),
            "seconds": round(each.seconds, 1),
            "log": each.log and str(each.log),
            "wheel": each.wheel and str(each.wheel),
        }
        for each in result.outcomes
    ]
    return {
        "torch": result.target.torch,
        "python": result.target.python,
        "folder": None if result.error else str(result.folder.path),
        "error": redact(result.error) or None,
        "packages": packages,
    }
