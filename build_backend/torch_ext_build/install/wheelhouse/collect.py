"""Runs the pipeline of `install` for one target, and puts the wheels into its folder."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from ..._util.errors import BuildError
from ..._util.log import warn
from ..._util.run import run
from ..apply.installation import Installation
from ..outcome import FAILED, PUBLISHED, Outcome
from ..resolve.pip import PIP_VARIABLES
from ..sources.installed import needed_by
from ..sources.source import Source, sources_of
from ..sources.wanted import Wanted
from ..wheels import checks
from ..wheels.portable import for_platform, is_portable
from ..workspace import Workspace
from .folder import Folder
from .listings import NO_DEPS, Listed, lock_text, requirements_text
from .unchanged import LastRun

_TRIAL_SECONDS = 1800


def collect(workspace: Workspace, wanted: Wanted, folder: Folder) -> list[Outcome]:
    """Fill a folder, and return the outcomes. If one is a failure, the folder stays incomplete."""
    last = LastRun(workspace, wanted, folder.path)
    if not workspace.rebuilds and (kept := last.outcomes()) is not None:
        return kept
    folder.withdraw()
    sources, installation = last.watch_sources(), Installation(workspace, wanted)
    outcomes = installation.prepare()
    outcomes += _of_torch(workspace, wanted, installation, outcomes)
    outcomes = [_delivered(workspace, each, folder.new_wheels) for each in outcomes]
    if any(each.result == FAILED for each in outcomes):
        return outcomes
    wheels = [Listed.of(each.wheel, each) for each in outcomes if each.wheel]
    wheels.sort(key=lambda each: each.name)
    requirements = _tried(workspace, requirements_text(wheels), folder.new_wheels)
    folder.publish(requirements, lock_text(workspace, wheels))
    outcomes = [replace(o, wheel=o.wheel and folder.path / o.wheel.name) for o in outcomes]
    last.remember(outcomes, sources)
    return outcomes


def _of_torch(
    workspace: Workspace, wanted: Wanted, installation: Installation, others: Sequence[Outcome]
) -> Iterator[Outcome]:
    """Fetch torch, or a package that it pins, if the command line names it, with what it needs."""
    installed, known = workspace.installed, {each.name for each in others}
    roots = [Source(s.name, s.name) for s in wanted.typed if s.name in installed.keys() - known]
    roots = [root for root in roots if root.name in workspace.image_packages]
    if any(root.name == "torch" for root in roots):
        roots += sources_of(installed["torch"].requirements, [""])
    names = sorted({s.name for s in needed_by(installed, roots)} & installed.keys() - known)
    if not names:
        return
    with workspace.progress.task("pip", "downloading torch", is_brief=True):
        files = installation.pip.download([f"{n}==={installed[n].version}" for n in names])
    for wheel in sorted(files):
        name, version, *_ = parse_wheel_filename(wheel.name)
        why = "the target's, as asked for"
        yield Outcome(
            name, str(version), PUBLISHED, "index", why, None, wheel, is_minor=name != "torch"
        )


def _delivered(workspace: Workspace, outcome: Outcome, folder: Path) -> Outcome:
    """Copy a package's wheel into the folder, under a name by which pip finds it."""
    if outcome.result == FAILED or not (wheel := outcome.wheel):
        return replace(outcome, wheel=None)
    if outcome.result == PUBLISHED and not is_portable(wheel):
        try:
            wheel = for_platform(workspace, wheel)
        except BuildError as error:
            return replace(outcome, result=FAILED, reason=str(error), wheel=None)
    name, version, tags = wheel.name.split("-", 2)
    if Version(version) != (true := Version(checks.fields_of(wheel)["Version"])):
        # pip wants the metadata's version. A label, as for `kernels`, becomes a build tag.
        label = re.sub(r"^[^+]*\+?", "", version) * (tags.count("-") == 2)
        wheel = wheel.replace(wheel.with_name(f"{name}-{true}-{f'0.{label}-' * bool(label)}{tags}"))
    checks.deliver(wheel, folder)
    return replace(outcome, wheel=folder / wheel.name)


def _tried(workspace: Workspace, requirements: str, folder: Path) -> str:
    """Ask pip whether the manual's command would work. Return the list, with a note if need be."""
    (path := workspace.scratch / "requirements.txt").write_text(requirements, encoding="ascii")
    environ = {k: v for k, v in workspace.environ.items() if not k.startswith("PIP_")}
    environ |= {**PIP_VARIABLES, "PIP_CONFIG_FILE": os.devnull}
    command = [sys.executable, "-m", "pip", "--python", str(workspace.python.executable), "install"]
    command += [
        "--dry-run",
        "--report",
        os.devnull,
        "--no-index",
        "-f",
        str(folder),
        "-r",
        str(path),
    ]
    if (plain := run(command, env=environ, seconds=_TRIAL_SECONDS)).ok:
        return requirements
    if not (alone := run([*command, "--no-deps"], env=environ, seconds=_TRIAL_SECONDS)).ok:
        raise BuildError(f"pip would not install the wheels: {alone.error_summary}")
    cause = next((line for line in plain.errors.splitlines() if "ERROR: " in line), "")
    warn(f"install this folder with --no-deps, or from its pylock.toml. Else pip says: {cause}")
    return NO_DEPS + requirements
