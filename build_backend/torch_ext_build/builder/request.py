"""One build request: gathers the facts, makes the plan, and fetches a toolkit if allowed."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from .._util.errors import BuildError, MissingCudaError
from .._util.log import log, warn
from ..probe.compiler import find_compilers
from ..probe.frontend import Frontend, parent_process, this_process
from ..probe.gpus import visible_gpus
from ..probe.interpreter import inspect_interpreter
from ..probe.isolation import is_isolated
from ..probe.resources import measure_resources
from ..probe.target_torch import TorchLocator
from ..probe.torch import probe_torch
from ..spec import ConfigSettings
from ..spec.build_spec import BuildSpec, WheelCommand
from ..spec.facts import Compilers, Facts, Torch
from ..spec.plan import Plan
from ..spec.planning import (
    OLDEST_FETCHED_CUDA,
    fetch_command,
    lacks_exact_toolkit,
    lacks_toolkit,
    make_plan,
    may_use_cuda,
)
from ..spec.project_files import BuildFiles
from ..spec.pyproject import Project, load_project
from ..spec.settings import Settings, backend_settings, load_settings
from ..toolkit.choose import choose_toolkit
from ..toolkit.fetch import Fetcher, fetched_ccache
from ..toolkit.parts import Part, lacking_parts

T = TypeVar("T")
COMMAND_VARIABLE = "_TORCH_EXT_BUILD_COMMAND"  # passes a WheelCommand to our own hooks
_MANY_SOURCES = 4


@dataclass(frozen=True)
class Request:
    """A project with its settings and the front end that has asked for it."""

    project: Project
    config: ConfigSettings
    settings: Settings
    frontend: Frontend
    environ: Mapping[str, str] = field(repr=False)
    any_python: bool = False  # true where nothing is compiled by this interpreter
    isolated: bool = False  # build isolation is on, so the user expects downloads
    command: WheelCommand | None = None
    known_torch: Torch | None = None  # saves importing it again for each of several packages

    @classmethod
    def from_hook(cls, config: ConfigSettings | None) -> Request:
        if sys.platform != "linux":
            raise BuildError(f"only Linux is supported, and this is {sys.platform}.")
        text = os.environ.get(COMMAND_VARIABLE)
        command = WheelCommand(**json.loads(text)) if text else None
        request = cls.load(config or {}, load_project(Path.cwd()), parent_process(), os.environ)
        return replace(request, isolated=is_isolated(), command=command)

    @classmethod
    def from_command(
        cls,
        config: ConfigSettings,
        project: Project | Path,
        environ: Mapping[str, str] = os.environ,
    ) -> Request:
        project = load_project(project) if isinstance(project, Path) else project
        frontend = replace(this_process(), environ=dict(environ))
        return replace(cls.load(config, project, frontend, environ), any_python=True)

    @classmethod
    def load(
        cls,
        config: ConfigSettings,
        project: Project,
        frontend: Frontend,
        environ: Mapping[str, str],
    ) -> Request:
        settings = load_settings(config, environ, project, frontend.cwd)
        return cls(project, config, settings, frontend, dict(environ))

    def spec(self, plan: Plan | None, *, editable: bool = False) -> BuildSpec:
        """Return the spec for building the project as it is asked for, under this plan."""
        return BuildSpec(
            self.project,
            self.settings,
            backend_settings(self.config),
            plan,
            self.environ,
            editable=editable,
            command=self.command,
        )

    @cached_property
    def locator(self) -> TorchLocator:
        return TorchLocator(
            self.project, self.settings, self.frontend, self.environ, self.any_python
        )

    @cached_property
    def _facts_without_cuda(self) -> Facts:
        target, root = self.locator.locate_torch()
        torch = self.known_torch or probe_torch(target.interpreter, root)
        return Facts(
            target,
            torch,
            measure_resources(),
            notices=self.locator.check_version(target, torch),
        )

    def _compilers(self) -> Compilers:
        own = fetched_ccache(self.settings.cache_root)
        return find_compilers(self.locator.locate_torch()[0].interpreter, self.environ, own)

    def _fetcher(self) -> Fetcher:
        facts = self._facts_without_cuda
        cuda, python = str(facts.torch.cuda), facts.target.interpreter
        return Fetcher(self.settings.cache_root, cuda, python, self.frontend)

    def fetcher_of(self, environ: Mapping[str, str]) -> Fetcher:
        """Return a fetcher that needs no torch. `environ` has the user's indexes."""
        python, mode = (
            inspect_interpreter(Path(sys.executable), environ),
            self.settings.fetch_toolkit,
        )
        forbidden_by = mode.source * (mode.value == "off")
        return Fetcher(
            self.settings.cache_root, "", python, self.frontend, forbidden_by=forbidden_by
        )

    def fetch_ccache(self, *, insist: bool = False) -> None:
        """Fetch ccache if there is no compiler cache, and the project is large enough to gain."""
        mode, compilers = self.settings.fetch_toolkit.value, self._compilers()
        if compilers.cache or compilers.is_cache_off or (mode == "off" and not insist):
            return
        insist, torch = insist or mode == "on", self._facts_without_cuda.torch
        has_kernels = may_use_cuda(self.settings, torch) and self._files.kernels
        # A hook cannot know that its user will ever build again.
        if insist or has_kernels or (self.any_python and self._files.count >= _MANY_SOURCES):
            self._fetcher().ccache(insist=insist)

    def _facts(self) -> Facts:
        facts = replace(self._facts_without_cuda, compilers=self._compilers())
        if not may_use_cuda(self.settings, facts.torch):
            return facts
        toolkit, notices = choose_toolkit(self.settings, facts, self.environ)
        gpus, gpu_notices = visible_gpus(self.environ) if toolkit else ((), [])
        notices = [*facts.notices, *notices, *gpu_notices]
        return replace(facts, toolkit=toolkit, gpus=gpus, notices=tuple(notices))

    def plan(self, *, fetch: bool = False, exact: bool = False, whole: bool = False) -> Plan:
        """Discover the facts, and return the plan.

        With `fetch`, a toolkit is fetched first if none works with this torch, and so are the parts
        that it lacks and the project includes. With `exact` too, also if the one found is not of
        torch's exact CUDA version. With `whole`, all the parts that it lacks.
        """
        facts, fetcher = self._facts(), self._fetcher()
        is_inexact = exact and lacks_exact_toolkit(facts)
        if fetch and (is_inexact or lacks_toolkit(self.settings, facts)):
            try:
                fetcher.toolkit()
            except BuildError as error:
                raise BuildError(
                    f"torch {facts.torch.version} needs a CUDA {fetcher.cuda} toolkit, and {error}."
                    "\n  Set CUDA_HOME to one, or with a network run: "
                    + fetch_command(facts.target)
                ) from None
            facts = self._facts()
        plan = make_plan(self.settings, facts)
        if not (parts := self._missing_parts(plan, whole=whole) if fetch else []):
            return plan
        for part in parts:
            try:
                fetcher.part(part)
            except BuildError as error:  # The sources that include it may not be compiled.
                warn(f"going on without {part.header}, as {error}")
                break
        return make_plan(self.settings, self._facts())

    @cached_property
    def _files(self) -> BuildFiles:
        return BuildFiles(self.project.root)

    def _missing_parts(self, plan: Plan, *, whole: bool = False) -> list[Part]:
        cuda = plan.cuda
        if not cuda or not cuda.shares_runtime or cuda.toolkit.major < OLDEST_FETCHED_CUDA:
            return []
        return [p for p in lacking_parts(cuda.view) if whole or p.is_used(self._files.includes)]

    def with_plan(
        self, step: Callable[[Plan], T], first: Plan | None = None, *, compiles: bool = True
    ) -> T:
        """Run `step` with the plan. If it fails for lack of CUDA, fetch a toolkit and retry once.

        Often only the build can tell whether a project needs CUDA, or merely uses it when it is
        there. The fetch-toolkit setting decides whether fetching is allowed. `first` is the first
        plan.
        """
        mode, cuda = self.settings.fetch_toolkit.value, self.settings.cuda.value
        may_fetch = mode == "on" or (mode == "auto" and self.isolated)
        is_asked = may_fetch and "on" in (mode, cuda)
        if may_fetch and compiles and not first:
            self.fetch_ccache()
        plan = first or self.plan(fetch=is_asked)
        if may_fetch and compiles and not (first or is_asked):
            is_plain = plan.lacks_toolkit and cuda == "auto" and self._files.plainly_need_cuda
            plan = self.plan(fetch=True) if is_plain or self._missing_parts(plan) else plan
        try:
            return step(plan)
        except MissingCudaError as error:
            if not plan.lacks_toolkit:
                raise
            if not may_fetch:
                command = f"To fetch it now, run: {fetch_command(plan.target)}"
                raise BuildError(f"{error}\n  {command}") from None
        log("this project needs CUDA, and no toolkit here fits its torch")
        return step(self.plan(fetch=True))
