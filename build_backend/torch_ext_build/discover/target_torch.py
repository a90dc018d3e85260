"""Which torch a build is for: the target's, or the one that the installer is about to bring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from .._util.errors import BuildError, pip_install
from ..config.pyproject import Project
from ..config.settings import Settings
from ..model.facts import Target, Torch
from .frontend import Frontend
from .pins import locked_torch, requested_torch
from .target import find_target, is_isolated, own_interpreter
from .torch import installed_version

OLDEST_TORCH = (2, 4)


@dataclass(frozen=True)
class TorchLocator:
    project: Project
    settings: Settings
    frontend: Frontend
    any_python: bool = False  # true where nothing is compiled by this interpreter

    @cached_property
    def target(self) -> Target:
        return find_target(self.settings.python, self.frontend, any_python=self.any_python)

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

    def check_version(
        self, target: Target, torch: Torch, declared: Sequence[Requirement] = ()
    ) -> tuple[str, ...]:
        """Refuse a torch that is too old or about to be replaced, and return notices.

        `declared` are the torch requirements in the project's built metadata.
        """
        python = target.interpreter.executable
        if torch.release < OLDEST_TORCH:
            raise BuildError(
                f"{python} has torch {torch.version}, and the oldest supported is 2.4. "
                f"Run: {pip_install('torch>=2.4', python=python)}"
            )
        unmet = [
            str(requirement)
            for requirement in (*self.torch_requirements, *declared)
            if not requirement.specifier.contains(torch.version, prereleases=True)
        ]
        if unmet and self.frontend.installs_dependencies:
            raise BuildError(
                f"this install needs {unmet[0]}, so it would replace torch {torch.version} right "
                f"after building for it. First run: {pip_install(*unmet, python=python)}"
                "  (or keep this torch with --no-deps)"
            )
        return tuple(f"torch {torch.version} does not satisfy {text}" for text in unmet)
