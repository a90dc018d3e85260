"""One request to build: gathers the facts that the plan is made from."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from .errors import BuildError
from .frontend import Frontend, parent_process
from .hooks import ConfigSettings
from .pins import locked_torch, requested_torch
from .plan import Facts, Plan, make_plan, may_use_cuda
from .prerequisites import cxx_command, pip_install
from .probe import Torch, installed_version, probe_torch
from .project import Project, load_project
from .resources import measure_resources
from .settings import Settings, load_settings
from .target import Target, find_target, is_isolated, own_interpreter
from .toolkit import find_toolkit, visible_gpus, wheel_paths, with_host_compiler

OLDEST_TORCH = (2, 4)
COMPILER_CACHES = ("ccache", "sccache")


@dataclass(frozen=True)
class Request:
    project: Project
    settings: Settings
    frontend: Frontend
    any_abi: bool = False  # true where nothing is compiled by this interpreter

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
    def target(self) -> Target:
        return find_target(self.settings.python, self.frontend, any_abi=self.any_abi)

    @property
    def torch_requirements(self) -> list[Requirement]:
        return [*self.project.torch_requirements, *requested_torch(self.frontend)]

    @cached_property
    def _targets_torch(self) -> Path | None:
        """The target's torch, unless `uv sync` is about to replace it with the locked one."""
        root, locked = self.target.interpreter.torch_dir, locked_torch(self.frontend)
        if root and locked and not self.settings.python and is_isolated():
            return root if (installed_version(root) or "").partition("+")[0] == locked else None
        return root

    def missing_torch(self) -> list[str]:
        """What the front end must install for the build: nothing, if the target has torch."""
        if self._targets_torch or self.settings.python:
            return []
        return list(dict.fromkeys(map(str, self.torch_requirements))) or ["torch"]

    def locate_torch(self) -> tuple[Target, Path]:
        """The target's torch, else the one that the front end installed for the build."""
        target, theirs = self.target, self._targets_torch
        builder = own_interpreter() if is_isolated() else None
        ours = builder.torch_dir if builder else None
        if theirs:
            if ours and installed_version(ours) != installed_version(theirs):
                notice = (
                    f"the build environment has torch {installed_version(ours)}, but the build "
                    f"is for the target's torch {installed_version(theirs)}"
                )
                target = replace(target, notices=(*target.notices, notice))
            return target, theirs
        python = target.interpreter.executable
        if builder and ours and not self.settings.python:
            reason = f"the build environment, as {python} has yet to get this torch"
            return Target(builder, reason, target.notices), ours
        wanted = [str(requirement) for requirement in self.torch_requirements] or ["torch"]
        raise BuildError(
            f"{python} ({target.reason}) has no torch. Run: {pip_install(*wanted, python=python)}"
            "  (or name another interpreter with -C torch.python=PATH)"
            + "".join(f"\n  {notice}" for notice in target.notices)
        )

    def plan(self) -> Plan:
        target, root = self.locate_torch()
        torch = probe_torch(target.interpreter, root)
        facts = Facts(
            target,
            torch,
            measure_resources(),
            compiler_cache=next(filter(None, map(shutil.which, COMPILER_CACHES)), None),
            notices=self._check_version(target, torch),
        )
        if may_use_cuda(self.settings, torch):
            facts = self._with_cuda(facts)
        return make_plan(self.settings, facts)

    def _check_version(self, target: Target, torch: Torch) -> tuple[str, ...]:
        python = target.interpreter.executable
        if torch.release < OLDEST_TORCH:
            raise BuildError(
                f"{python} has torch {torch.version}, and the oldest supported is 2.4. "
                f"Run: {pip_install('torch>=2.4', python=python)}"
            )
        unmet = [
            str(requirement)
            for requirement in self.torch_requirements
            if not requirement.specifier.contains(torch.version, prereleases=True)
        ]
        if unmet and self.frontend.installs_dependencies:
            raise BuildError(
                f"this install needs {unmet[0]}, so it would replace torch {torch.version} right "
                f"after building for it. First run: {pip_install(*unmet, python=python)}"
                "  (or keep this torch with --no-deps)"
            )
        return tuple(f"torch {torch.version} does not satisfy {text}" for text in unmet)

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
