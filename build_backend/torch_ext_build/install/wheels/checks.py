"""Checks finished wheels, stages them, and prepares them for pip."""

from __future__ import annotations

import json
import re
import shutil
import zipfile
from collections.abc import Mapping
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from ..._util.files import scratch_folder
from ...elf.contents import Binaries
from ...payload import LOADER_PREFIX
from ...payload.guard import STAMP_NAME
from ...spec.build_spec import BuildSpec
from ...wheel.archive import UnpackedWheel, reading_wheel
from ...wheel.audit.build_audit import BuildAudit
from ...wheel.audit.findings import Finding
from ...wheel.files import SHARED_OBJECT, folder_binaries, unpacked_code
from ...wheel.guards import GuardWriter
from ...wheel.stamp import kernels_of
from ..resolve.freshness import (
    first_failure,
    incompatibility,
    missing_gpu_code,
    without_alternatives,
)
from ..sources.receipt import RECEIPT_NAME, Receipt
from ..workspace import Workspace


def names_in(wheel: Path) -> list[str]:
    with reading_wheel(wheel) as archive:
        return archive.namelist()


def metadata_of(wheel: Path) -> str:
    with reading_wheel(wheel) as archive:
        return archive.read(f"{_dist_info(archive)}/METADATA").decode(errors="replace")


def fields_of(wheel: Path) -> Message:
    return HeaderParser().parsestr(metadata_of(wheel))


def _dist_info(archive: zipfile.ZipFile) -> str:
    tops = (name.partition("/")[0] for name in archive.namelist())
    return next(top for top in tops if top.endswith(".dist-info"))


def kernels_in(wheel: Path) -> str:
    """Return the `kernels` that a wheel was built with, or "" if it has them all."""
    if not any(STAMP_NAME in name or LOADER_PREFIX in name for name in names_in(wheel)):
        return ""
    with unpacked_code(wheel) as root:
        return "".join({kernels_of(path) for path in folder_binaries(root).values()})


def has_binaries(wheel: Path) -> bool:
    return any(map(SHARED_OBJECT.fullmatch, names_in(wheel)))


def inspect_published(workspace: Workspace, wheel: Path, version: str) -> tuple[bool, str | None]:
    """Return whether a wheel uses torch, and why it does not fit, if so. No code of it runs."""
    with unpacked_code(wheel) as root:
        files = folder_binaries(root)
        if not workspace.auditor.audit(files):
            return False, None
        return True, incompatibility(workspace, files, version) or missing_gpu_code(
            workspace, files
        )


def is_of_unknown_torch(wheel: Path) -> bool:
    """Whether a wheel fits one torch only, and has no stamp, label or pin that says which."""
    names, pinned = (
        names_in(wheel),
        re.search(r"(?mi)^Requires-Dist: torch *\(?[=~]=", metadata_of(wheel)),
    )
    if pinned or any(
        re.search(rf"{STAMP_NAME}|{LOADER_PREFIX}|torch[-_]?\d|\+pt\d", n) for n in names
    ):
        return False
    with unpacked_code(wheel) as root:
        binaries = Binaries(folder_binaries(root))
        return any(map(binaries.is_tied_to_torch, binaries.objects))


def load_failure(
    workspace: Workspace, wheel: Path, spec: BuildSpec, *, is_published: bool = False
) -> tuple[str, Finding] | None:
    """Audit and trial-load a cached or published wheel, and return why it fails, if it does.

    Of a published one only the binaries that link torch count, as others may need its own loader.
    """
    with scratch_folder() as scratch:
        unpacked = UnpackedWheel(wheel, scratch / "site-packages")
        files = without_alternatives(workspace, folder_binaries(unpacked.root))
        binaries = Binaries(files)
        if is_published:
            needed = (
                n for n in binaries.objects if binaries.links_torch(n) or binaries.is_dependency(n)
            )
            binaries = Binaries(files := {name: files[name] for name in needed})
        assert spec.plan is not None
        audit = BuildAudit(spec.settings, spec.plan, unpacked.metadata.get_all("Requires-Dist", []))
        by_path = GuardWriter(unpacked, binaries, ()).is_loaded_by_path
        verdicts = audit.verdicts(unpacked.root, files, binaries, by_path, borrow_site=True)
        return first_failure(verdicts)


def stage(workspace: Workspace, wheel: Path) -> None:
    """Unpack a wheel where later builds and trial loads see it."""
    for name in (name for name in names_in(wheel) if name.startswith("nvidia/")):
        if (workspace.stage / name).is_symlink():  # to the target, which must not be written
            (workspace.stage / name).unlink()
    for name in UnpackedWheel(wheel, workspace.stage).executables:
        (workspace.stage / name).chmod(0o755)


def add_records(wheel: Path, origin: Mapping[str, Any] | None, receipt: Receipt | None) -> None:
    """Add direct_url.json and the receipt to our copy of a wheel. pip adds them to RECORD."""
    with zipfile.ZipFile(wheel, "a") as archive:
        folder = _dist_info(archive)
        if origin:
            archive.writestr(f"{folder}/direct_url.json", json.dumps(origin))
        if receipt:
            archive.writestr(f"{folder}/{RECEIPT_NAME}", receipt.as_text())


def deliver(wheel: Path, folder: Path) -> None:
    """Copy a wheel into a folder atomically."""
    with scratch_folder(folder) as staging:
        shutil.copyfile(wheel, staging / wheel.name)
        (staging / wheel.name).replace(folder / wheel.name)
