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
from .._util.log import log
from ..probe.compiler import find_compilers
from ..probe.frontend import Frontend, parent_process, this_process
from ..probe.gpus import visible_gpus
from ..probe.isolation import is_isolated
from ..probe.resources import measure_resources
from ..probe.target_torch import TorchLocator
from ..probe.torch import probe_torch
from ..spec import ConfigSettings
from ..spec.build_spec import BuildSpec, WheelCommand
from ..spec.facts import Facts, Torch
from ..spec.plan import Plan
from ..spec.planning import (
    fetch_command,
    lacks_exact_toolkit,
    lacks_toolkit,
    make_plan,
    may_use_cuda,
)
from ..spec.pyproject import Project, load_project
from ..spec.settings import Settings, backend_settings, load_settings
from ..toolkit.choose import choose_toolkit
from ..toolkit.fetch import fetch_toolkit

T = TypeVar("T")
COMMAND_VARIABLE = "_TORCH_EXT_BUILD_COMMAND"  # passes a WheelCommand to our own hooks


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
            compilers=find_compilers(target.interpreter, self.environ),
            notices=self.locator.check_version(target, torch),
        )

    def _facts(self) -> Facts:
        facts = self._facts_without_cuda
        if not may_use_cuda(self.settings, facts.torch):
            return facts
        toolkit, notices = choose_toolkit(self.settings, facts, self.environ)
        gpus, gpu_notices = visible_gpus(self.environ) if toolkit else ((), [])
        notices = [*facts.notices, *notices, *gpu_notices]
        return replace(facts, toolkit=toolkit, gpus=gpus, notices=tuple(notices))

    def plan(self, *, fetch: bool = False, exact: bool = False) -> Plan:
        """Discover the facts, and return the plan.

        With `fetch`, a toolkit is fetched first if none works with this torch. With `exact` too,
        also if the one found is not of torch's exact CUDA version.
        """
        facts = self._facts()
        is_inexact = exact and lacks_exact_toolkit(facts)
        if fetch and (is_inexact or lacks_toolkit(self.settings, facts)):
            python, cuda = facts.target.interpreter, str(facts.torch.cuda)
            try:
                fetch_toolkit(self.settings.cache_root, cuda, python, self.frontend)
            except BuildError as error:
                raise BuildError(
                    f"torch {facts.torch.version} needs a CUDA {cuda} toolkit, and {error}.\n  "
                    f"Set CUDA_HOME to one, or with a network run: {fetch_command(facts.target)}"
                ) from None
            facts = self._facts()
        return make_plan(self.settings, facts)

    def with_plan(self, step: Callable[[Plan], T], first: Plan | None = None) -> T:
        """Run `step` with the plan. If it fails for lack of CUDA, fetch a toolkit and retry once.

        Only the build can tell whether a project needs CUDA, or merely uses it when it is there.
        The fetch-toolkit setting decides whether fetching is allowed. `first` is the first plan.
        """
        mode = self.settings.fetch_toolkit.value
        may_fetch = mode == "on" or (mode == "auto" and self.isolated)
        plan = first or self.plan(fetch=may_fetch and "on" in (mode, self.settings.cuda.value))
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
