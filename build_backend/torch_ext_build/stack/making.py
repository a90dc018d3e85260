"""One package from its source to a wheel: from the cache if that has it, else by a build."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from .._util.run import run
from ..config.settings import PACKAGES_KEY, TABLE
from ..model.plan import Plan
from ..pipeline.session import BUILD_SECONDS
from .builder import Builder, builder_for
from .installed import Receipt
from .outcome import BUILT, CACHED
from .package import Package
from .wheels import has_binaries, load_failure
from .workspace import Workspace

_IMPORT_SECONDS = 300


@dataclass(frozen=True)
class Made:
    result: str
    reason: str
    wheel: Path | None = None  # none in a dry run
    receipt: Receipt | None = None


def make(
    workspace: Workspace,
    package: Package,
    neighbours: Mapping[str, str],
    provided: Collection[str],
    *,
    dry_run: bool = False,
    fetch: bool = True,
) -> Made:
    """Return a wheel that has loaded. With `fetch`, a toolkit is fetched before it is missed."""
    provided = {*provided, *workspace.extensions_among(package.build_requirements)}
    folder = Path(tempfile.mkdtemp(dir=workspace.scratch))
    with builder_for(
        workspace, package, neighbours=neighbours, provided=provided, shares_torch=True
    ) as builder:
        builder.relax_cuda_setting()
        plan = builder.make_plan(fetch=fetch and not dry_run and builder.may_use_cuda)
        builder.follow_habits(cuda=bool(plan.cuda or plan.lacks_toolkit), force_build=True)
        slot = builder.slot("wheels")
        if dry_run:
            entry, reason = builder.look_up(slot)
            return Made(CACHED, "it is in the cache") if entry else Made(BUILT, reason)
        with slot.locked(BUILD_SECONDS):
            entry, reason = builder.look_up(slot)
            if entry and (wheel := entry.copy_to(folder)):
                if not (failure := load_failure(workspace, wheel, builder.request, plan)):
                    return Made(CACHED, "from the cache", wheel, builder.receipt(entry.inputs))
                reason = f"the cached wheel fails here ({failure})"
            if workspace.installs:
                _require_imports(builder, plan)
            with package.noting_products():
                wheel = folder / builder.front_end().make_wheel(folder)
            if (problem := lack_of_modules(builder, wheel)) and not _only_warns(builder):
                raise BuildError(problem)
            if plan.lacks_toolkit and builder.make_plan(fetch=False).cuda:  # fetched meanwhile
                slot = builder.slot("wheels")
            inputs = builder.store(slot, wheel)
            return Made(
                BUILT, reason or "the cached wheel was damaged", wheel, builder.receipt(inputs)
            )


def make_in_place(workspace: Workspace, package: Package, output: Path) -> Path:
    """Build a folder or an sdist as pip would: always, and with its own settings."""
    with builder_for(workspace, package) as builder:
        if package.name in workspace.habits:
            plan = builder.make_plan(
                fetch=builder.request.settings.cuda.value == "on" and workspace.isolated
            )
            builder.follow_habits(cuda=bool(plan.cuda or plan.lacks_toolkit), force_build=False)
        wheel = output / builder.front_end().make_wheel(output)
        if problem := lack_of_modules(builder, wheel):
            log(f"warning: {problem}")
        return wheel


def _require_imports(builder: Builder, plan: Plan) -> None:
    """Refuse before hours of compiling what could not be loaded afterwards."""
    python = plan.target.interpreter
    code = "import importlib, sys, torch; importlib.import_module(sys.argv[1])"
    for module in () if _only_warns(builder) else builder.habits.imports:
        result = run(
            [python.executable, "-c", code, module], env=python.environ, seconds=_IMPORT_SECONDS
        )
        cause = result.errors.strip().splitlines()[-1].replace(f"{builder.workspace.stage}/", "")
        # Without a driver nothing can be told, and its own installed module may be the old one.
        if not result.ok and re.search(r"undefined symbol: (?!_Z)|version `", cause):
            raise BuildError(
                f"{module}, which it needs, cannot be loaded beside this torch's libraries "
                f"({cause}). Ask for an older version of {builder.package.name}."
            )


def _only_warns(builder: Builder) -> bool:
    return builder.request.settings.audit.value == "warn"


def lack_of_modules(builder: Builder, wheel: Path) -> str | None:
    """Return a message if a known package has built nothing, as several do with status 0."""
    package = builder.package
    is_expected = package.name in builder.workspace.habits and builder.habits.compiled
    if not is_expected or package.editable or has_binaries(wheel):
        return None
    plan = builder.plan
    cause = f" CUDA is off: {plan.why_no_cuda}." if plan and not plan.cuda else ""
    return (
        f"the build of {package.name} has ended with no compiled module.{cause} Set the variable "
        f"that turns its compiling on, or unset one that skips it. If it needs none, put "
        f"compiled = false in [tool.{TABLE}.{PACKAGES_KEY}.{package.name}]."
    )
