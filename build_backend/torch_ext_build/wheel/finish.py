"""The step after any build: relocates, stamps, guards, audits and loads its binaries."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from ..elf.contents import Binaries
from ..launcher import journal
from ..spec.build_spec import BuildSpec
from ..spec.plan import Plan
from ..spec.project_files import BuildFiles
from .archive import UnpackedWheel
from .audit.build_audit import BuildAudit
from .audit.load import Loader
from .files import folder_binaries
from .guards import GuardWriter, guard_editable, stamp_in_place
from .runpath import Relocator
from .shortfalls import Shortfalls
from .stamp import stamp_text


def finish(
    unpacked: UnpackedWheel,
    spec: BuildSpec,
    plan: Plan,
    scratch: Path,
    earlier: Collection[str],
    loader: Loader | None,
) -> None:
    """Relocate, stamp, guard, audit and trial-load a built wheel's files. Raises BuildError.

    `scratch` is the session's folder, and `earlier` names the binaries that the project had before.
    An editable build may leave its modules outside the wheel. Those are audited where they are.
    """
    journal_folder, project = scratch / "journal", spec.project
    root, files, linked = (
        unpacked.root,
        folder_binaries(unpacked.root),
        journal.read("module", journal_folder),
    )
    if spec.editable and not files:
        root, files = _built_in_place(project.root, journal_folder)
    binaries, build_files = Binaries(files), BuildFiles(project.root)
    requirements = unpacked.metadata.get_all("Requires-Dist", [])
    audit = BuildAudit(spec.settings, plan, requirements, bool(build_files.kernels), loader)
    shortfalls = Shortfalls(spec, plan, binaries, journal_folder)
    shortfalls.refuse_prebuilt(earlier)

    def stamp(names: Sequence[str]) -> str:
        each = {PurePosixPath(name).name: binaries.variant([name], plan.torch) for name in names}
        whole = binaries.variant(names, plan.torch, _oldest_torch(plan, journal_folder))
        name = unpacked.metadata.get("Name", project.name)
        return stamp_text(name, whole, each, plan, spec.command)

    if files and root != unpacked.root:
        stamp_in_place(root, binaries, stamp)
        audit.audit(root, files, binaries, lambda _: False)
    elif files:
        temporary = [scratch, project.root / "build", *spec.temporary_folders]
        relocator = Relocator(binaries, plan, temporary, spec.environ.get("LDFLAGS", ""))
        unpacked.is_changed = relocator.relocate()
        guards = GuardWriter(unpacked, binaries, linked)
        activate = spec.settings.guard.value and not spec.editable
        guards.add(stamp, activate=activate, also_stable=bool(plan.stable_abi))
        if spec.command and spec.command.kernels:  # whether or not a binary uses torch
            guards.stamp_metadata(stamp)
        audit.audit(root, files, binaries, guards.is_loaded_by_path, borrow_site=True)
    if spec.editable and spec.settings.guard.value:
        guard_editable(unpacked, root, binaries, stamp)
    shortfalls.check_cuda(build_files, unpacked.names)


def _oldest_torch(plan: Plan, journal_folder: Path) -> str:
    """Return the oldest torch release whose stable interface the build has targeted."""
    if plan.stable_abi:
        return plan.stable_abi.value
    # The project's own TORCH_TARGET_VERSION, as in 0x020a000000000000.
    macros = (
        re.match(r"0x(0?\d)([\da-f]{2})0{12}(ULL)?$", text, re.I)
        for text in journal.read("stable", journal_folder)
    )
    named = [(int(found[1], 16), int(found[2], 16)) for found in macros if found]
    return ".".join(map(str, max(named, default=plan.torch.release)))


def _built_in_place(root: Path, journal_folder: Path) -> tuple[Path, dict[str, Path]]:
    """Return the folder in which an editable build has left its modules, and the modules."""
    for prefix in map(Path, journal.read("prefix", journal_folder)):
        if found := folder_binaries(prefix):
            return prefix, found
    linked = journal.read("module", journal_folder)
    found = folder_binaries(root, importable_only=True)
    return root, {name: path for name, path in found.items() if path.name in linked}
