"""One request to build: gathers the facts that the plan is made from."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from .._util.errors import BuildError
from ..config import ConfigSettings
from ..config.pyproject import Project, load_project
from ..config.settings import Settings, load_settings
from ..discover.compiler import COMPILER_CACHES, cxx_command
from ..discover.cuda import find_toolkit, wheel_paths, with_host_compiler
from ..discover.frontend import Frontend, parent_process
from ..discover.gpus import visible_gpus
from ..discover.resources import measure_resources
from ..discover.target_torch import TorchLocator
from ..discover.torch import probe_torch
from ..model.facts import Facts
from ..model.plan import Plan
from ..planning.plan import make_plan, may_use_cuda


@dataclass(frozen=True)
class Request:
    project: Project
    settings: Settings
    frontend: Frontend
    any_python: bool = False  # true where nothing is compiled by this interpreter

    @classmethod
    def from_hook(cls, config: ConfigSettings | None) -> Request:
        if sys.platform != "linux":
            raise BuildError(f"only Linux is supported, and this is {sys.platform}.")
        return cls.load(config, Path.cwd(), parent_process())

    @classmethod
    def load(cls, config: ConfigSettings | None, root: Path, frontend: Frontend) -> Request:
        project = load_project(root)
        return cls(project, load_settings(config, os.environ, project, frontend.cwd), frontend)

    @cached_property
    def locator(self) -> TorchLocator:
        return TorchLocator(self.project, self.settings, self.frontend, self.any_python)

    def plan(self) -> Plan:
        target, root = self.locator.locate_torch()
        torch = probe_torch(target.interpreter, root)
        facts = Facts(
            target,
            torch,
            measure_resources(),
            compiler_cache=next(filter(None, map(shutil.which, COMPILER_CACHES)), None),
            notices=self.locator.check_version(target, torch),
        )
        if may_use_cuda(self.settings, torch):
            facts = self._with_cuda(facts)
        return make_plan(self.settings, facts)

    def _with_cuda(self, facts: Facts) -> Facts:
        sys_path = facts.target.interpreter.sys_path
        toolkit, notices = find_toolkit(self.settings.cuda_home, os.environ, facts.torch, sys_path)
        if toolkit is None:
            return replace(facts, notices=(*facts.notices, *notices))
        cxx = next(
            (word for word in cxx_command() if Path(word).name not in COMPILER_CACHES), "c++"
        )
        gpus, gpu_notices = visible_gpus(os.environ)
        return replace(
            facts,
            toolkit=with_host_compiler(toolkit, cxx, facts.torch.cxx_standard, os.environ),
            gpus=gpus,
            wheel_include_dirs=tuple(wheel_paths(sys_path, "include")),
            notices=(*facts.notices, *notices, *gpu_notices),
        )
