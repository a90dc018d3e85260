"""One build, whatever the backend: plan, let the project build, and finish its wheel."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from .._util.errors import BuildError
from .._util.files import make_output_folder, scratch_folder
from .._util.log import log
from ..probe.compiler import require_compiler
from ..spec.plan import Plan
from ..spec.pyproject import torch_requirements_among
from ..spec.report import describe
from ..wheel.archive import read_metadata
from ..wheel.finish import finish
from .request import Request
from .session import Session, open_session
from .summary import summarised

# Runs the project's backend in a session, and returns the name of the wheel in the given folder.
Backend = Callable[[Session, Plan, Path], str]


def build_wheel(
    request: Request,
    backend: Backend,
    directory: Path,
    metadata_directory: str | None = None,
    *,
    editable: bool = False,
    own_cmake: bool = False,
    writes_in_project: bool = True,
    scripts: Path | None = None,
) -> str:
    """Plan, run `backend`, finish its wheel, and return the wheel's name in `directory`.

    A failed build leaves no wheel there. The keyword arguments are those of `open_session`.
    """

    def build(plan: Plan) -> str:
        _announce_and_check(request, plan, metadata_directory)
        make_output_folder(directory)
        with (
            scratch_folder(directory) as staging,  # a rename from it gives a whole wheel or none
            open_session(
                request,
                plan,
                compiling=True,
                editable=editable,
                own_cmake=own_cmake,
                writes_in_project=writes_in_project,
                scripts=scripts,
            ) as session,
            summarised(session, plan.compilers.cache),
        ):
            session.outputs = (directory,)
            wheel = staging / backend(session, plan, staging)
            finish(wheel, request, plan, session, editable=editable)
            return wheel.replace(directory / wheel.name).name

    return request.with_plan(build)


def _announce_and_check(request: Request, plan: Plan, metadata_directory: str | None) -> None:
    """Print the plan, and fail early if torch or the compiler cannot be used."""
    log(f"building {request.project.name}\n{describe(plan)}")
    if not any((folder / "ATen/ATen.h").is_file() for folder in plan.torch.include_dirs):
        raise BuildError(f"the torch in {plan.torch.root} has no C++ headers. Reinstall torch.")
    require_compiler(plan.compilers, plan.torch.cxx_standard)
    # Only the metadata shows what a setup.py has in install_requires.
    if metadata_directory and (path := Path(metadata_directory, "METADATA")).is_file():
        declared = torch_requirements_among(read_metadata(path).get_all("Requires-Dist", []))
        request.locator.check_version(plan.target, plan.torch, declared)
