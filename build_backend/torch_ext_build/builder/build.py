"""One build, whatever the backend: let the project build under its spec, and finish its wheel."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from email.message import Message
from pathlib import Path

from .._util.cache import cache_folder
from .._util.cache_prune import prune_daily
from .._util.errors import BuildError
from .._util.files import make_output_folder, scratch_folder
from .._util.log import log, warn
from ..launcher import journal
from ..probe.compiler import require_compiler
from ..probe.target_torch import TorchLocator
from ..spec.build_spec import BuildSpec
from ..spec.kernels import with_label
from ..spec.project_files import project_files
from ..spec.pyproject import torch_requirements_among
from ..spec.report import describe
from ..wheel.archive import UnpackedWheel, read_metadata
from ..wheel.audit.load import early_loader
from ..wheel.files import SHARED_OBJECT
from ..wheel.finish import finish
from .cmake import kept_build_folder
from .session import Session, open_session
from .setup_py import clear_build_folder
from .summary import summarised
from .workers import warn_of_other_files

# Runs the project's backend in a session, and returns the name of the wheel in the given folder.
Backend = Callable[[Session, Path], str]


def build_wheel(
    spec: BuildSpec,
    locator: TorchLocator,
    backend: Backend,
    directory: Path,
    metadata_directory: str | None = None,
    *,
    own_cmake: bool = False,
    writes_in_project: bool = True,
) -> tuple[Path, dict[str, list[str]]]:
    """Run `backend`, and return its finished wheel in `directory` and the reported inputs.

    A failed build leaves no wheel there. The keyword arguments are those of `open_session`.
    """
    plan, root = spec.plan, spec.project.root
    assert plan is not None

    def check_torch(metadata: Message) -> None:
        # Only the metadata shows what a setup.py has in install_requires.
        declared = torch_requirements_among(metadata.get_all("Requires-Dist", []))
        locator.check_version(plan.target, plan.torch, declared)

    log(f"building {spec.project.name}\n{describe(plan)}")
    if not any((folder / "ATen/ATen.h").is_file() for folder in plan.torch.include_dirs):
        raise BuildError(f"the torch in {plan.torch.root} has no C++ headers. Reinstall torch.")
    require_compiler(plan.compilers, plan.torch.cxx_standard, spec.environ)
    if metadata_directory and (path := Path(metadata_directory, "METADATA")).is_file():
        check_torch(read_metadata(path))
    make_output_folder(directory)
    with (
        scratch_folder(directory) as partial,  # a rename from it gives a whole wheel or none
        open_session(
            spec, compiling=True, own_cmake=own_cmake, writes_in_project=writes_in_project
        ) as session,
        summarised(session, plan.compilers.cache),
        early_loader(plan.target.interpreter) as loader,
    ):
        session.outputs = (directory,)
        if not own_cmake:
            session.environ |= clear_build_folder(root, session.scratch, spec.environ)
        earlier = _binaries_before(spec)
        wheel = partial / backend(session, partial)
        doubts = _warn_of_failed_files(session)
        unpacked = UnpackedWheel(wheel, session.scratch / "site-packages")
        check_torch(unpacked.metadata)
        if not session.entries("linked") and any(map(SHARED_OBJECT.fullmatch, unpacked.names)):
            doubts.append("its binaries were not seen to be linked")
        if session.entries("step"):
            doubts.append("it was compiled on workers, whose systems are not known")
            warn_of_other_files(session.entries("worker-file"))
        journal.record("unknown", *doubts)
        finish(unpacked, spec, plan, session.scratch, earlier, loader)
        if unpacked.is_changed or "SOURCE_DATE_EPOCH" in spec.environ:
            unpacked.pack(wheel)
        with wheel.open("rb") as file:
            os.fsync(file.fileno())
        prune_daily(cache_folder(spec.settings.cache_root))
        reported = session.reported()
        reported["unknown"] += doubts
        kernels = spec.command and spec.command.kernels
        name = with_label(wheel.name, kernels) if kernels else wheel.name
        return wheel.replace(directory / name), reported


def _binaries_before(spec: BuildSpec) -> set[str]:
    """Return the names of the binaries in the project, and in a build folder that it keeps."""
    root, kept = spec.project.root, kept_build_folder(spec.project, spec.backend_settings)
    folders = [root, *([root / re.sub(r"[^/]*\{.*", "", kept)] if kept else [])]
    return {path.name for each in folders for path in project_files(each) if ".so" in path.name}


def _warn_of_failed_files(session: Session) -> list[str]:
    """Show the errors that a project has gone on after, as it does for an optional module.

    Return them as reasons not to cache the wheel. A file that is gone was a test of the compiler.
    """
    doubts = []
    for path, _, error in session.failures():
        if Path(path).is_relative_to(session.root) and os.path.exists(path):
            warn(f"the build has gone on without a part that failed: {error}")
            doubts.append("a part of it has failed")
    return doubts
