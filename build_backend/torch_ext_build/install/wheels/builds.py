"""The builds of one command, and each source's metadata: from its PKG-INFO, or from its backend."""

from __future__ import annotations

from pathlib import Path

from ..._util.errors import BuildError
from ..._util.log import log
from ...spec.packages import requirements_of
from ...wheel.archive import read_metadata
from ..sources.edits import edited
from ..sources.package import Package
from ..workspace import Workspace
from .package_build import PackageBuild


class Builds:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._builds: dict[tuple[Path, str], PackageBuild] = {}

    def of(self, package: Package) -> PackageBuild:
        """Return a package's build. Its metadata and its wheel share one build environment."""
        # Until the backend has been asked, the name and so the package's settings may be a guess.
        state = [package.name in self._workspace.repeated, self._workspace.preload, package.patches]
        state.append(str(package.kernels))
        key = package.root, ascii([self._settings_of(package), *state])
        if key not in self._builds:
            self._builds[key] = PackageBuild(self._workspace, package)
        return self._builds[key]

    def with_edits(self, package: Package) -> Package:
        """Return a package with its edits. Its backend is asked only if its name is not known."""
        return self._edited(package) if package.has_known_name else self.read(package)

    def read(self, package: Package) -> Package:
        """Return a package with its edits and its metadata."""
        package = self._edited(package)
        package.note_metadata(self._metadata_of(package))
        # Only its backend may have known its name.
        return package if (again := self._edited(package)) is package else self.read(again)

    def _edited(self, package: Package) -> Package:
        workspace, name = self._workspace, package.name
        workspace.named.update([name] * package.is_named)
        if package.is_edited or not workspace.edits_of(name):
            return package
        patches, kernels = workspace.patches_of(name), workspace.kernels_of(name)
        return edited(package, patches, kernels, workspace.scratch)

    def _metadata_of(self, package: Package) -> str:
        """Return a package's METADATA, with the requirements that its settings add."""
        static = package.root / "PKG-INFO"
        is_sdist = package.top is not None and static.is_file() and not package.patches
        if not is_sdist or (self._workspace.resolves and not _has_fixed_requirements(static)):
            try:
                assumed = self._settings_of(package)
                package.note_metadata(self.of(package).metadata())
                is_right = assumed == self._settings_of(package)
                return self.with_undeclared(
                    package, package.metadata if is_right else self.of(package).metadata()
                )
            except BuildError as error:
                if not is_sdist:
                    raise
                log(f"going by its PKG-INFO for now, because {error}")  # its build will tell
        return self.with_undeclared(package, static.read_text(encoding="utf-8", errors="replace"))

    def with_undeclared(self, package: Package, metadata: str) -> str:
        """Return the METADATA's headers, with the requirements that the package's settings add."""
        headers = metadata.partition("\n\n")[0].rstrip("\n").split("\n")
        package.note_metadata(metadata)
        listed = self._workspace.packages.get(package.name)
        added = requirements_of(listed, package.version) if listed else []
        return "\n".join([*headers, *(f"Requires-Dist: {text}" for text in added), ""])

    def _settings_of(self, package: Package) -> object:
        return self._workspace.packages.get(package.name), self._workspace.recipe_of(package.name)


def _has_fixed_requirements(path: Path) -> bool:
    """Whether an sdist promises the requirements of its wheels (PEP 643)."""
    metadata = read_metadata(path)
    dynamic = {name.lower() for name in metadata.get_all("Dynamic", [])}
    return metadata.get("Metadata-Version", "") >= "2.2" and "requires-dist" not in dynamic
