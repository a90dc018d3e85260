"""One package from its source to a wheel: from the cache if that has it, else by a build."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from .._util.run import run
from ..binary.wheel import read_metadata
from ..config.packages import requirements_of
from ..config.settings import PACKAGES_KEY, TABLE
from ..model.facts import Sourced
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


def describe(workspace: Workspace, package: Package, *, needs_dependencies: bool) -> str:
    """Return a package's METADATA, with the requirements that its habits add."""
    static = package.root / "PKG-INFO"
    is_sdist = package.top is not None and static.is_file()
    if is_sdist and (not needs_dependencies or _has_fixed_requirements(static)):
        text = static.read_text(encoding="utf-8", errors="replace")
    else:
        try:
            text = _prepared_metadata(workspace, package)
        except BuildError as error:
            if not is_sdist:
                raise
            log(f"going by its PKG-INFO for now, because {error}")  # its build will tell
            text = static.read_text(encoding="utf-8", errors="replace")
    return with_undeclared(workspace, package, text)


def _has_fixed_requirements(path: Path) -> bool:
    """Whether an sdist promises the requirements of its wheels (PEP 643)."""
    metadata = read_metadata(path)
    dynamic = {name.lower() for name in metadata.get_all("Dynamic", [])}
    return metadata.get("Metadata-Version", "") >= "2.2" and "requires-dist" not in dynamic


def _prepared_metadata(workspace: Workspace, package: Package) -> str:
    for _ in range(2):  # again if its name was misjudged, and so its habits
        assumed = workspace.habits.get(package.name), workspace.recipe_of(package.name)
        with builder_for(workspace, package, provided=_natives(workspace, package)) as builder:
            _leave_cuda_open(builder)
            has_cuda = bool(workspace.torch.cuda) and builder.request.settings.cuda.value != "off"
            builder.follow_habits(cuda=has_cuda, force_build=True)
            text = builder.metadata()
        if assumed == (workspace.habits.get(package.name), workspace.recipe_of(package.name)):
            break
    return text


def _natives(workspace: Workspace, package: Package) -> list[str]:
    """Return the build requirements that pip could not build for this torch."""
    return [name for name in package.build_requirements if name in workspace.natives]


def with_undeclared(workspace: Workspace, package: Package, metadata: str) -> str:
    headers = metadata.partition("\n\n")[0].rstrip("\n").split("\n")
    package.note_metadata(metadata)
    habits = workspace.habits.get(package.name)
    added = requirements_of(habits, package.version) if habits else []
    return "\n".join([*headers, *(f"Requires-Dist: {text}" for text in added), ""])


def _leave_cuda_open(builder: Builder) -> None:
    """Keep `cuda=on` from failing a package that has no CUDA code to give."""
    if builder.request.settings.cuda.value == "on" and not _may_use_cuda(builder):
        builder.config = {**builder.config, "torch.cuda": "auto"}
        settings = replace(builder.request.settings, cuda=Sourced("auto", "the default"))
        builder.request = replace(builder.request, settings=settings)


def _may_use_cuda(builder: Builder) -> bool:
    return builder.package.name in builder.workspace.habits or builder.package.tree.may_use_cuda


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
    provided = {*provided, *_natives(workspace, package)}
    folder = Path(tempfile.mkdtemp(dir=workspace.scratch))
    with builder_for(
        workspace, package, neighbours=neighbours, provided=provided, shares_torch=True
    ) as builder:
        _leave_cuda_open(builder)
        plan = builder.make_plan(fetch=fetch and not dry_run and _may_use_cuda(builder))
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
