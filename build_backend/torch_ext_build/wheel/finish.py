"""The step after any build: relocates, stamps, guards, audits and loads its binaries."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from .._util.errors import BuildError
from .._util.log import log
from ..builder.request import Request
from ..builder.session import Session
from ..elf.contents import Binaries
from ..payload import GUARD_NAME, guard_source
from ..payload.guard import STAMP_NAME
from ..spec.archs import format_archs
from ..spec.plan import Plan
from ..spec.pyproject import torch_requirements_among
from .archive import UnpackedWheel
from .audit.build_audit import BuildAudit
from .files import folder_binaries
from .guards import GuardWriter
from .runpath import Relocator
from .stamp import stamp_text


def finish(wheel: Path, request: Request, plan: Plan, session: Session, *, editable: bool) -> None:
    """Relocate, stamp, guard, audit and trial-load a built wheel, in place. Raises BuildError.

    An editable build may leave its modules outside the wheel. Those are stamped and audited where
    they are.
    """
    unpacked = UnpackedWheel(wheel, session.scratch / "site-packages")
    requirements = unpacked.metadata.get_all("Requires-Dist", [])
    request.locator.check_version(plan.target, plan.torch, torch_requirements_among(requirements))
    project = unpacked.metadata.get("Name", request.project.name)
    files = folder_binaries(unpacked.root)
    binaries = Binaries(files)
    root, in_place = _built_in_place(session) if editable and not files else (session.root, {})
    build_audit = BuildAudit(
        request, plan, requirements, compiled=bool(session.entries("compiled"))
    )

    def stamp(among: Binaries, names: Sequence[str]) -> str:
        each = {PurePosixPath(name).name: among.variant([name], plan.torch) for name in names}
        whole = among.variant(names, plan.torch, _oldest_torch(plan, session))
        return stamp_text(project, whole, each, plan, request.command)

    if in_place:
        binaries = Binaries(in_place)
        _stamp_in_place(root, binaries, partial(stamp, binaries))
        build_audit.audit(root, in_place, binaries, lambda _: False)
    elif files:
        temporary = [session.scratch, session.root / "build", *request.temporary_folders]
        unpacked.is_changed = Relocator(binaries, plan, temporary).relocate()
        guards = GuardWriter(unpacked, binaries, session.entries("module"))
        activate = request.settings.guard.value and not editable
        guards.add(partial(stamp, binaries), activate=activate, also_stable=bool(plan.stable_abi))
        build_audit.audit(
            unpacked.root, files, binaries, guards.is_loaded_by_path, borrow_site=True
        )
    if binaries.objects or not editable:
        _check_cuda(binaries, request, plan)
    if unpacked.is_changed:
        unpacked.pack(wheel)
    with wheel.open("rb") as file:
        os.fsync(file.fileno())


def _oldest_torch(plan: Plan, session: Session) -> str:
    """Return the oldest torch release whose stable interface the build has targeted."""
    if plan.stable_abi:
        return plan.stable_abi.value
    # The project's own TORCH_TARGET_VERSION, as in 0x020a000000000000.
    macros = (
        re.match(r"0x(0?\d)([\da-f]{2})0{12}(ULL)?$", text, re.I)
        for text in session.entries("stable")
    )
    named = [(int(found[1], 16), int(found[2], 16)) for found in macros if found]
    return ".".join(map(str, max(named, default=plan.torch.release)))


def _built_in_place(session: Session) -> tuple[Path, dict[str, Path]]:
    """Return the folder in which an editable build has left its modules, and the modules."""
    for prefix in map(Path, session.entries("prefix")):
        if found := folder_binaries(prefix):
            return prefix, found
    linked = session.entries("module")
    found = folder_binaries(session.root, importable_only=True)
    return session.root, {name: path for name, path in found.items() if path.name in linked}


def _stamp_in_place(root: Path, binaries: Binaries, stamp: partial[str]) -> None:
    """Write a guard and a stamp into each package folder that holds an editable's binaries."""
    for folder in {PurePosixPath(name).parent for name in binaries.objects}:
        # A top-level module gets none: every such project would claim the same file name.
        if any((root / folder / name).exists() for name in ("__init__.py", GUARD_NAME)):
            names = [name for name in binaries.objects if PurePosixPath(name).parent == folder]
            (root / folder / GUARD_NAME).write_bytes(guard_source())
            (root / folder / STAMP_NAME).write_text(stamp(names), encoding="utf-8")


def _check_cuda(binaries: Binaries, request: Request, plan: Plan) -> None:
    """Raise if CUDA was required and none was built, and log each binary's architectures."""
    built = binaries.variant(binaries.objects, plan.torch)
    if plan.cuda and plan.cuda.required and not built.uses_cuda:
        raise BuildError(
            f"CUDA is required by {request.settings.cuda.source}, but the wheel has no CUDA code, "
            "so none was written. Look in the project's instructions for the variable or option "
            "that turns its CUDA code on, or pass -C torch.cuda=auto."
        )
    for name in binaries.objects:
        if archs := binaries.variant([name], plan.torch).archs:
            log(f"{name} has GPU code for {format_archs(archs)}")
