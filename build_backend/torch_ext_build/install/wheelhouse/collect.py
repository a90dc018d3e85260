"""Runs the pipeline of `install` for one target, and puts the wheels into its folder."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ..._util.errors import BuildError
from ..._util.log import warn
from ..._util.run import run
from ..apply.installation import Installation
from ..outcome import FAILED, PUBLISHED, Outcome
from ..resolve.pip import make_venv, pip_command, without_pip_settings, write_placeholder
from ..sources.indexes import Routes
from ..sources.overrides import Overrides
from ..sources.wanted import Wanted
from ..wheels import checks
from ..wheels.portable import for_platform, is_portable
from ..workspace import Workspace
from .folder import Folder
from .listings import NO_DEPS, Listed, lock_text, requirements_text
from .unchanged import LastRun
from .with_torch import add_needs_of_torch, fetch_torch

_TRIAL_SECONDS = 1800


def collect(workspace: Workspace, wanted: Wanted, folder: Folder) -> list[Outcome]:
    """Fill a folder, and return the outcomes. If one is a failure, the folder stays incomplete."""
    last = LastRun(workspace, wanted, folder.path)
    if not workspace.rebuilds and (kept := last.outcomes()) is not None:
        return kept
    folder.withdraw()
    add_needs_of_torch(workspace, wanted)
    sources, installation = last.watch_sources(), Installation(workspace, wanted)
    outcomes = installation.prepare()
    outcomes += fetch_torch(workspace, wanted, installation.pip, {each.name for each in outcomes})
    outcomes = [_delivered(workspace, each, folder.new_wheels) for each in outcomes]
    if any(each.result == FAILED for each in outcomes):
        return outcomes
    wheels = [Listed.of(each.wheel, each) for each in outcomes if each.wheel]
    wheels.sort(key=lambda each: each.name)
    requirements = _tried(workspace, requirements_text(wheels), folder.new_wheels)
    folder.publish(requirements, lock_text(workspace, wheels))
    outcomes = [replace(o, wheel=o.wheel and folder.path / o.wheel.name) for o in outcomes]
    last.remember(outcomes, wheels, sources)
    return outcomes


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
    """Ask pip whether the manual's command would work in an image that has only this torch.

    Return the list, with a note if need be.
    """
    site = make_venv(workspace.python, venv := workspace.scratch / "image")
    names = {*workspace.image_packages, *(source.name for source in workspace.needs_of_torch)}
    for info in (workspace.installed[name].info for name in names & workspace.installed.keys()):
        (site / info.name).symlink_to(info)
    for name in workspace.protected.keys() - workspace.installed.keys():
        write_placeholder(site, name, workspace.protected[name])
    (path := venv / "requirements.txt").write_text(requirements, encoding="ascii")
    environ = without_pip_settings(workspace.environ)
    command = [*pip_command(venv, Routes(), Overrides()), "install", "--dry-run", "--no-index"]
    command += ["--find-links", folder.absolute().as_uri(), "-r", str(path)]
    if (plain := run(command, env=environ, seconds=_TRIAL_SECONDS)).ok:
        return requirements
    if not (alone := run([*command, "--no-deps"], env=environ, seconds=_TRIAL_SECONDS)).ok:
        raise BuildError(f"pip would not install the wheels: {alone.error_summary}")
    cause = next((line for line in plain.errors.splitlines() if "ERROR: " in line), "")
    cause = "a wheel needs another by its URL" if "hashes" in cause.lower() else cause
    warn(f"install this folder with --no-deps, or from its pylock.toml. Else pip stops: {cause}")
    return NO_DEPS + requirements
