"""What CMake and setup.py builds share: checks before compiling, and the audit after linking."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from ..audit.checks import Auditor, Finding, Verdict, runpath_findings
from ..binary.elf import ElfError, SharedObject
from ..binary.files import wheel_binaries
from ..discover.compiler import require_compiler
from ..discover.target import is_build_environment
from ..discover.tools import python_include_dirs
from ..model.plan import Plan
from ..planning.report import describe
from .request import Request


def start_build(request: Request) -> Plan:
    python_include_dirs()
    plan = request.plan()
    log(f"building {request.project.name}\n{describe(plan)}")
    if not (plan.torch.root / "include/ATen/ATen.h").is_file():
        raise BuildError(f"the torch in {plan.torch.root} has no C++ headers. Reinstall torch.")
    require_compiler(plan.torch.cxx_standard)
    return plan


def deliver(wheel: Path, directory: Path, request: Request, plan: Plan, *, editable: bool) -> str:
    """Move a wheel to where the front end expects it, but only if it passes the audit."""
    with wheel_binaries(wheel) as files:
        audit_build(files, request, plan, editable=editable)
    directory.mkdir(parents=True, exist_ok=True)
    shutil.move(wheel, directory / wheel.name)
    return wheel.name


def audit_build(files: dict[str, Path], request: Request, plan: Plan, *, editable: bool) -> None:
    findings = {verdict.name: verdict.findings for verdict in Auditor(plan.torch).audit(files)}
    for name in files.keys() - findings.keys():
        with contextlib.suppress(ElfError):
            findings[name] = tuple(runpath_findings(SharedObject(files[name])))
    own_folders = [request.project.root, plan.torch.root.parent, Path(tempfile.gettempdir())]

    # conda's compilers add this one, and the environment may lie inside the project.
    own_lib = str(plan.target.interpreter.executable.parent.parent / "lib")

    def is_fatal(finding: Finding) -> bool:
        if finding.cause == "runpath":
            # A local build may well need a folder such as /opt/mpi/lib.
            entries = (entry for entry in finding.details if entry != own_lib)
            return not editable and any(_is_inside(entry, own_folders) for entry in entries)
        allowed = finding.cause == "cuda" and request.settings.allow_cuda_mismatch.value
        return finding.fatal and not allowed

    verdicts = [
        Verdict(name, tuple(replace(finding, fatal=is_fatal(finding)) for finding in found))
        for name, found in sorted(findings.items())
        if found
    ]
    text = "\n".join(verdict.describe() for verdict in verdicts)
    if not all(verdict.fits for verdict in verdicts):
        raise BuildError(
            f"the build failed its audit against torch {plan.torch.version}, so no wheel was "
            f"written. Look for the cause in the project's flags, CXXFLAGS and LDFLAGS.\n{text}"
        )
    if files:
        log(f"the audit against torch {plan.torch.version} passed\n{text}".strip())


def _is_inside(entry: str, folders: Sequence[Path]) -> bool:
    path = Path(entry).resolve()
    return is_build_environment(path) or any(path.is_relative_to(f.resolve()) for f in folders)
