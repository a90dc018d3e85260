"""Gets one package's wheel from its source: from the cache, or else by a build."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.log import log
from ..._util.run import run
from ...builder.session import BUILD_SECONDS
from ...spec.plan import Plan
from ...spec.settings import PACKAGES_KEY, TABLE
from ..outcome import BUILT, CACHED
from ..sources.installed import Receipt
from ..sources.package import Package
from ..workspace import Workspace
from .builder import Builder, builder_for
from .checks import has_binaries, load_failure

_IMPORT_SECONDS = 300


@dataclass(frozen=True)
class WheelResult:
    """A package's wheel, and whether it was built or cached."""

    result: str
    reason: str
    wheel: Path | None = None  # none in a dry run
    receipt: Receipt | None = None


def get_wheel(
    workspace: Workspace,
    package: Package,
    neighbours: Mapping[str, str],
    provided: Collection[str],
    *,
    dry_run: bool = False,
    fetch: bool = True,
) -> WheelResult:
    """Return a wheel that has passed its trial load, from the cache or by a build.

    A dry run only looks in the cache. With `fetch`, a missing toolkit is fetched before the build,
    and not after its first failure. `neighbours` and `provided` are as in `Builder`.
    """
    provided = {*provided, *workspace.extensions_among(package.build_requirements)}
    folder = Path(tempfile.mkdtemp(dir=workspace.scratch))
    with builder_for(
        workspace, package, neighbours=neighbours, provided=provided, shares_torch=True
    ) as builder:
        builder.relax_cuda_setting()
        plan = builder.make_plan(fetch=fetch and not dry_run and builder.may_use_cuda)
        builder.apply_habits(cuda=bool(plan.cuda or plan.lacks_toolkit), force_build=True)
        slot = builder.slot("wheels")
        if dry_run:
            entry, reason = builder.look_up(slot)
            return (
                WheelResult(CACHED, "it is in the cache") if entry else WheelResult(BUILT, reason)
            )
        with slot.locked(BUILD_SECONDS):
            entry, reason = builder.look_up(slot)
            if entry and (wheel := entry.copy_to(folder)):
                if not (failure := load_failure(workspace, wheel, builder.request, plan)):
                    return WheelResult(
                        CACHED, "from the cache", wheel, builder.receipt(entry.inputs)
                    )
                reason = f"the cached wheel fails here ({failure})"
            if workspace.installs:
                _require_imports(builder, plan)
            with package.tracking_outputs():
                wheel = folder / builder.backend_caller().make_wheel(folder)
            if (problem := _missing_modules_error(builder, wheel)) and not _only_warns(builder):
                raise BuildError(problem)
            if plan.lacks_toolkit and builder.make_plan(fetch=False).cuda:  # fetched meanwhile
                slot = builder.slot("wheels")
            inputs = builder.store(slot, wheel)
            return WheelResult(
                BUILT, reason or "the cached wheel was damaged", wheel, builder.receipt(inputs)
            )


def build_uncached(workspace: Workspace, package: Package, output: Path) -> Path:
    """Build one folder or sdist into `output` as pip would: with no cache, and return the wheel."""
    with builder_for(workspace, package) as builder:
        if package.name in workspace.habits:
            plan = builder.make_plan(
                fetch=builder.request.settings.cuda.value == "on" and workspace.isolated
            )
            builder.apply_habits(cuda=bool(plan.cuda or plan.lacks_toolkit), force_build=False)
        wheel = output / builder.backend_caller().make_wheel(output)
        if problem := _missing_modules_error(builder, wheel):
            log(f"warning: {problem}")
        return wheel


def _require_imports(builder: Builder, plan: Plan) -> None:
    """Raise before a long build if a dependency named in the habits' `imports` cannot load."""
    python = plan.target.interpreter
    code = "import importlib, sys, torch; importlib.import_module(sys.argv[1])"
    for module in () if _only_warns(builder) else builder.habits.imports:
        result = run(
            [python.executable, "-c", code, module], env=python.environ, seconds=_IMPORT_SECONDS
        )
        cause = result.errors.strip().splitlines()[-1].replace(f"{builder.workspace.stage}/", "")
        # Only missing C symbols count. Other errors may come from a missing driver, or from
        # the old installed build of this very package.
        if not result.ok and re.search(r"undefined symbol: (?!_Z)|version `", cause):
            raise BuildError(
                f"{module}, which it needs, cannot be loaded beside this torch's libraries "
                f"({cause}). Ask for an older version of {builder.package.name}."
            )


def _only_warns(builder: Builder) -> bool:
    return builder.request.settings.audit.value == "warn"


def _missing_modules_error(builder: Builder, wheel: Path) -> str | None:
    """Return an error if a known package has compiled nothing, as several do with status 0."""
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
