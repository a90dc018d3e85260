"""What both fronts do before and after compiling."""

from __future__ import annotations

import shutil
from pathlib import Path

from .errors import BuildError, say
from .plan import Plan
from .prerequisites import python_include_dirs, require_compiler
from .report import describe
from .request import Request


def start_build(request: Request) -> Plan:
    python_include_dirs()
    plan = request.plan()
    say(f"building {request.project.name}\n{describe(plan)}")
    if not (plan.torch.root / "include/ATen/ATen.h").is_file():
        raise BuildError(f"the torch in {plan.torch.root} has no C++ headers. Reinstall torch.")
    require_compiler(plan.torch.cxx_standard)
    return plan


def audited_wheel(
    wheel: Path, directory: Path, request: Request, plan: Plan, *, editable: bool
) -> str:
    directory.mkdir(parents=True, exist_ok=True)
    shutil.move(wheel, directory / wheel.name)
    return wheel.name
