"""One package's build: its spec, its metadata, and its wheel from the cache or from its backend."""

from __future__ import annotations

import json
import re
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import digest_of
from ..._util.lock import locked
from ..._util.log import log, warn
from ..._util.run import run
from ...builder.request import Request
from ...builder.setup_py import BUILD_OPTION
from ...builder.startup.downloads import NO_WHEELS_VARIABLE
from ...launcher import MACROS_VARIABLE, SCHEDULER_VARIABLE
from ...spec.build_spec import BuildSpec, WheelCommand
from ...spec.environment import of_scheduler, without_noise
from ...spec.facts import Sourced
from ...spec.packages import PackageSettings, with_archs
from ...spec.plan import Plan
from ...spec.settings import PACKAGES_KEY, TABLE, given_settings
from ..outcome import BUILT, CACHED
from ..sources.installed import installed_in
from ..sources.package import Package
from ..workspace import Workspace
from .backend_caller import BackendCaller, plans_itself
from .build_env import BuildEnvironment
from .cache import Entry, Slot
from .checks import has_binaries, load_failure
from .inputs import Inputs
from .portable import for_platform
from .recipes import Asked

_IN_STAMP = ("cuda", "archs", "min-arch", "allow-cuda-mismatch", "audit", "fetch-toolkit")
_IMPORT_SECONDS = 300


@dataclass(frozen=True)
class WheelResult:
    """A package's wheel, and whether it was built or cached."""

    result: str
    wheel: Path | None  # none if a dry run would build it
    miss: str = ""  # why a cached one would not do, if there was any
    states: Mapping[str, str] | None = None  # of the outside files, if it is in the cache


class PackageBuild:
    def __init__(self, workspace: Workspace, package: Package, *, is_alone: bool = False) -> None:
        """`is_alone` marks the only folder or sdist of a `wheel` command: its settings hold."""
        self._workspace, self._package, self._is_alone = workspace, package, is_alone
        self._listed = workspace.packages.get(package.name, PackageSettings())
        self._scratch = Path(tempfile.mkdtemp(dir=workspace.scratch))
        self._venv: BuildEnvironment | None = None
        self.asked = Asked(workspace, package)
        self._request = self._make_request()

    def _make_request(self) -> Request:
        workspace, package, environ = self._workspace, self._package, self.asked.environ
        if self._is_cacheable:
            declared = self._listed.variables_for(cuda=True)
            environ = without_noise(environ, {*package.build_files.variables, *declared})
        request = Request.from_command(self.asked.config, package.project, environ)
        if package.top and (workers := request.settings.workers) and TABLE in workers.source:
            config = {**request.config, "torch.workers": "off"}  # they are its author's
            request = Request.from_command(config, package.project, environ)
        request = replace(request, isolated=workspace.isolated)
        if self._is_alone:
            return request
        if request.settings.worker_prefix:
            scheduler = json.dumps(of_scheduler(workspace.environ))
            request = replace(request, environ={**environ, SCHEDULER_VARIABLE: scheduler})
        if request.settings.cuda.value == "on" and not self._may_use_cuda:  # it would fail
            settings = replace(request.settings, cuda=Sourced("auto", "the default"))
            config = {**request.config, "torch.cuda": "auto"}
            request = replace(request, settings=settings, config=config)
        return replace(request, known_torch=workspace.imported_torch)

    @property
    def _is_cacheable(self) -> bool:
        return self._package.top is not None and not self._is_alone

    @property
    def _may_use_cuda(self) -> bool:
        files, is_listed = self._package.build_files, self._listed.is_extension
        is_likely = is_listed or bool(files.kernels) or files.mention("CUDA|nvcc")
        return is_likely or files.plainly_need_cuda

    def metadata(self) -> str:
        """Return the package's METADATA, from its backend."""

        def ask(plan: Plan) -> str:
            caller, spec = self._prepare(plan, ())
            return caller.make_metadata(spec).read_text(encoding="utf-8", errors="replace")

        return self._request.with_plan(ask, compiles=False)

    def wheel(
        self, provided: Collection[str], needed: Collection[str], *, dry_run: bool, rebuild: bool
    ) -> WheelResult:
        """Return a wheel that has passed its trial load, from the cache or by a build.

        `provided` are the packages that we have built, and `needed` this one's dependencies. A dry
        run only looks in the cache.
        """
        workspace, request = self._workspace, self._request
        may_fetch = (workspace.resolves or workspace.isolated) and not dry_run
        fetch = may_fetch and self._may_use_cuda and request.settings.fetch_toolkit.value != "off"

        def attempt(plan: Plan) -> WheelResult:
            caller, spec = self._prepare(plan, provided)
            self.asked.check_nothing_is_missing(spec)
            if not self._is_cacheable:
                return WheelResult(BUILT, None if dry_run else self._build(caller, spec)[0])
            # A package that was staged by chance could as well have been built after this one.
            staged = installed_in([workspace.stage]).keys() - set(needed)
            optional = [f"package {name}" for name in staged]
            return self._through_cache(caller, spec, optional, dry_run=dry_run, rebuild=rebuild)

        if may_fetch:
            request.fetch_ccache()
        first = request.plan(fetch=fetch, exact=self._listed.exact_cuda)
        return attempt(first) if dry_run else request.with_plan(attempt, first)

    def wheel_alone(self) -> Path:
        """Build as pip would: with no cache, and with a toolkit only once it is needed."""
        request = self._request

        def attempt(plan: Plan | None) -> Path:
            return self._build(*self._prepare(plan, ()))[0]

        if plans_itself(request.project) and self._package.name not in self._workspace.packages:
            return attempt(None)
        is_exact = self._listed.exact_cuda and request.settings.cuda.value == "on"
        fetch = is_exact and request.isolated and request.settings.fetch_toolkit.value != "off"
        return request.with_plan(attempt, request.plan(fetch=True, exact=True) if fetch else None)

    def _prepare(
        self, plan: Plan | None, provided: Collection[str]
    ) -> tuple[BackendCaller, BuildSpec]:
        """Make the spec, install the build requirements, and return the spec completed by them."""
        workspace, request = self._workspace, self._request
        provided = {*provided, *workspace.extensions_among(self._package.build_requirements)}
        if self._venv and not self._venv.distributions().keys().isdisjoint(provided):
            self._venv = None  # it has an index's copy of a package that we have built since
        if workspace.isolated and not self._venv:
            target, torch_root = request.locator.locate_torch()
            folder = Path(tempfile.mkdtemp(dir=self._scratch), "env")
            self._venv = BuildEnvironment(
                folder,
                target.interpreter,
                torch_root,
                request.frontend,
                replace(workspace.routes, files={}),
            )
        caller = BackendCaller(request, self._venv, self._scratch)
        return caller, caller.with_requirements(self._spec(plan), provided)

    def _spec(self, plan: Plan | None) -> BuildSpec:
        workspace, package, planned = self._workspace, self._package, plan and plan.cuda
        spec = self._request.spec(plan, editable=package.editable)
        cuda = bool(plan and (planned or plan.lacks_toolkit))
        # With no GPU and no list from the user, the project's own default architectures win.
        archs = planned.archs if planned and (planned.archs_given or planned.gpus) else ()
        variables = with_archs(
            self.asked.package_variables(cuda=cuda), archs, plan.jobs.value if plan else 0
        )
        variables |= {NO_WHEELS_VARIABLE: "1"} if self._listed.block_download else {}
        if package.kernels:
            macros = (switch.define for switch in package.kernels.switches.values())
            variables[MACROS_VARIABLE] = " ".join(macros)
        options, given = self._listed.options_for(cuda=cuda), given_settings(self._request.config)
        spec = replace(
            spec,
            environ={**spec.environ, **variables},
            backend_settings={
                **({BUILD_OPTION: options} if options else {}),
                **spec.backend_settings,
            },
            package=self._listed,
            is_published=package.is_published and not package.is_edited,
            command=WheelCommand(
                package.stamp_source,
                {key: given[key] for key in _IN_STAMP if key in given},
                [] if workspace.isolated else ["--no-isolation"],
                list(package.patches),
                str(package.kernels or ""),
            ),
            temporary_folders=(workspace.scratch,),
        )
        if not self._is_cacheable:
            return spec
        others = {**workspace.installed, **installed_in([workspace.stage])}
        builds = {name: each.identity for name, each in others.items() if name != package.name}
        source = digest_of(package.digest, *package.patches.values(), package.kernels)
        return replace(spec, source=source, distributions=builds)

    def _through_cache(
        self,
        caller: BackendCaller,
        spec: BuildSpec,
        optional: Collection[str],
        *,
        dry_run: bool,
        rebuild: bool,
    ) -> WheelResult:
        workspace, package = self._workspace, self._package
        slot = Slot(workspace.slot_of(package.name, package.version))
        # Of two processes that want one wheel, one builds and the other waits.
        with locked(slot.folder, partial(log, important=True)) if not dry_run else nullcontext():
            began, inputs = time.time_ns(), Inputs(workspace, package, spec)
            if rebuild and not dry_run:
                slot.clear()  # the user knows of a change that we cannot see
            found = [] if rebuild else slot.look_up(inputs, optional)
            if not isinstance(found, Entry):
                more = f" and {len(found) - 3} more" * (len(found) > 3)
                miss = f"the cached build had another {', '.join(found[:3])}{more}" * bool(found)
            elif not (wheel := found.copy_to(self._scratch)):
                miss = "the cached wheel was damaged"
            elif failure := not dry_run and load_failure(workspace, wheel, spec):
                miss = f"the cached wheel fails here ({failure[0]})"
            else:
                return WheelResult(CACHED, wheel, states=inputs.watched())
            if dry_run:
                return WheelResult(BUILT, None, miss)
            log(f"{package.name}: {miss or 'no wheel is taken from the cache'}")
            wheel, reported = self._build(caller, spec)
            if isinstance(known := inputs.after_build(reported, wheel, began), str):
                log(f"{wheel.name} is not cached, as {known}")
                return WheelResult(BUILT, wheel, miss)
            slot.add(wheel, known)
            return WheelResult(BUILT, wheel, miss, inputs.watched())

    def _build(self, caller: BackendCaller, spec: BuildSpec) -> tuple[Path, dict[str, list[str]]]:
        name, plan, only_warns = self._package.name, spec.plan, spec.settings.audit.value == "warn"
        if plan and self._workspace.resolves and not only_warns:
            self._require_imports(plan)
        wheel, reported = caller.make_wheel(spec, self._scratch / "wheel")
        # Several known packages compile nothing, and end with status 0.
        is_expected = self._listed.is_extension and self._listed.compiled
        if is_expected and not (spec.editable or has_binaries(wheel)):
            cause = f" CUDA is off: {plan.why_no_cuda}." if plan and not plan.cuda else ""
            problem = (
                f"the build of {name} has ended with no compiled module.{cause} Set the variable "
                f"that turns its compiling on, or unset one that skips it. If it needs none, put "
                f"compiled = false in [tool.{TABLE}.{PACKAGES_KEY}.{name}]."
            )
            if not only_warns:
                raise BuildError(problem)
            warn(problem)
        return for_platform(self._workspace, wheel), reported

    def _require_imports(self, plan: Plan) -> None:
        """Raise before a long build if a dependency that the package settings name cannot load."""
        python = plan.target.interpreter
        code = "import importlib, sys, torch; importlib.import_module(sys.argv[1])"
        for module in self._listed.imports:
            command = [str(python.executable), "-c", code, module]
            result = run(command, env=python.environ, seconds=_IMPORT_SECONDS)
            cause = result.errors.strip().splitlines()[-1].replace(f"{self._workspace.stage}/", "")
            # Only missing C symbols count. Other errors may come from a missing driver, or from
            # the old installed build of this very package.
            if not result.ok and re.search(r"undefined symbol: (?!_Z)|version `", cause):
                raise BuildError(
                    f"{module}, which it needs, cannot be loaded beside this torch's libraries "
                    f"({cause}). Take a newer library, as with --override 'nvidia-cublas>=13.3', "
                    f"or ask for an older version of {self._package.name}."
                )
