"""Gets a source's metadata: from its PKG-INFO if that can be trusted, else from its backend."""

from __future__ import annotations

from pathlib import Path

from ..._util.errors import BuildError
from ..._util.log import log
from ...spec.packages import requirements_of
from ...wheel.archive import read_metadata
from ..sources.package import Package
from ..workspace import Workspace
from .builder import builder_for


def source_metadata(workspace: Workspace, package: Package, *, needs_dependencies: bool) -> str:
    """Return a package's METADATA, with the requirements that its habits add."""
    static = package.root / "PKG-INFO"
    is_sdist = package.top is not None and static.is_file()
    if is_sdist and (not needs_dependencies or _has_fixed_requirements(static)):
        text = static.read_text(encoding="utf-8", errors="replace")
    else:
        try:
            text = _prepared_metadata(workspace, package)
        except BuildError as error:
            if not is_sdist:
                raise
            log(f"going by its PKG-INFO for now, because {error}")  # its build will tell
            text = static.read_text(encoding="utf-8", errors="replace")
    return with_undeclared(workspace, package, text)


def _has_fixed_requirements(path: Path) -> bool:
    """Whether an sdist promises the requirements of its wheels (PEP 643)."""
    metadata = read_metadata(path)
    dynamic = {name.lower() for name in metadata.get_all("Dynamic", [])}
    return metadata.get("Metadata-Version", "") >= "2.2" and "requires-dist" not in dynamic


def _prepared_metadata(workspace: Workspace, package: Package) -> str:
    """Return the METADATA from the project's backend."""
    for _ in range(2):  # again if the guessed name was wrong, and so were its habits
        assumed = workspace.habits.get(package.name), workspace.recipe_of(package.name)
        with builder_for(
            workspace, package, provided=workspace.extensions_among(package.build_requirements)
        ) as builder:
            builder.relax_cuda_setting()
            has_cuda = bool(workspace.torch.cuda) and builder.request.settings.cuda.value != "off"
            builder.apply_habits(cuda=has_cuda, force_build=True)
            text = builder.metadata()
        if assumed == (workspace.habits.get(package.name), workspace.recipe_of(package.name)):
            break
    return text


def with_undeclared(workspace: Workspace, package: Package, metadata: str) -> str:
    """Return the METADATA's headers, with the requirements that the package's habits add."""
    headers = metadata.partition("\n\n")[0].rstrip("\n").split("\n")
    package.note_metadata(metadata)
    habits = workspace.habits.get(package.name)
    added = requirements_of(habits, package.version) if habits else []
    return "\n".join([*headers, *(f"Requires-Dist: {text}" for text in added), ""])
