"""Refuses a wheel that would load, and is less than what the user has asked for."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .._util.errors import BuildError, MissingCudaError
from .._util.files import read_text
from .._util.log import log, warn
from ..elf.contents import Binaries
from ..launcher import journal
from ..launcher.rewrite.libraries import VERSION_HEADERS
from ..spec.archs import format_archs, merge, unsupported_gpus
from ..spec.build_spec import BuildSpec
from ..spec.plan import Cuda, Plan
from ..spec.project_files import BuildFiles, force_build_variables, project_files

_VERSION = re.compile(r"(?m)^#define +\w+_(?:MAJOR|MINOR|PATCH|PATCHLEVEL) +(\d+)\s*$")


@dataclass(frozen=True)
class Shortfalls:
    """Compares a build's binaries with its spec, and with what the launcher has seen."""

    spec: BuildSpec
    plan: Plan
    binaries: Binaries
    journal_folder: Path

    def refuse_prebuilt(self, earlier: Collection[str]) -> None:
        """Raise for a module that was neither linked now nor among the `earlier` file names."""
        binaries, root = self.binaries, self.spec.project.root
        own = [
            name
            for name in binaries.objects
            if binaries.is_module(name) or binaries.uses_torch(name)
        ]
        new = [name for name in own if PurePosixPath(name).name not in earlier]
        if not new or self.spec.is_published or journal.read("linked", self.journal_folder):
            return
        cures = (f"Set {name}={value}" for name, value in force_build_variables(root).items())
        try:
            self._refuse(
                f"{new[0]} does not come from this source. Nothing was compiled: the project "
                "downloaded or copied it, or called a compiler by its absolute path. "
                f"{next(cures, 'Look for its option to build from source')}."
            )
        except BuildError:
            # A copy that it has left in the project would pass for a vendored binary next time.
            names = {PurePosixPath(name).name for name in new}
            for path in (path for path in project_files(root) if path.name in names):
                path.unlink()
            raise

    def check_cuda(self, files: BuildFiles, names: Collection[str]) -> None:
        """Raise if GPU code is missing or unsound. `names` are those of the wheel's files."""
        cuda, mode = self.plan.cuda, self.spec.settings.cuda
        built = self.binaries.variant(self.binaries.objects, self.plan.torch)
        if cuda and cuda.required and not built.uses_cuda:
            raise BuildError(
                f"CUDA is required by {mode.source}, but the wheel has no CUDA code, "
                "so none was written. Look in the project's instructions for the option "
                "that turns its CUDA code on, or pass -C torch.cuda=optional."
            )
        is_expected = (
            self.plan.torch.cuda and mode.value in ("auto", "on") and self.spec.package.compiled
        )
        # A module that uses CUDA, beside kernels as files, compiles those while it runs.
        is_jit = built.uses_cuda and any(name.endswith((".cu", ".cuh")) for name in names)
        if is_expected and not (
            is_jit or built.archs or journal.read("kernels", self.journal_folder)
        ):
            self._refuse_unused_kernels(files, names)
        for name in self.binaries.objects:
            if archs := self.binaries.variant([name], self.plan.torch).archs:
                log(f"{name} has GPU code for {format_archs(archs)}")
        if cuda:
            self._check_gpus(cuda)
            self._check_headers(cuda)

    def _refuse_unused_kernels(self, files: BuildFiles, names: Collection[str]) -> None:
        # A project that ships its kernels as files compiles them while it runs.
        ships = any(name.endswith(".cu") for name in names)
        if not files.kernels or not files.mention(
            "CUDAExtension" + r"|\.cu\b" * (not ships), in_vendored=False
        ):
            return
        cure = "Look for the variable that turns them on, or try -C torch.cuda=on."
        raise (BuildError if self.plan.cuda else MissingCudaError)(
            f"torch {self.plan.torch.version} has CUDA, but none of the project's .cu files, "
            f"such as {files.kernels[0].relative_to(self.spec.project.root)}, was compiled. "
            f"{cure if self.plan.cuda else f'CUDA is off: {self.plan.why_no_cuda}.'}\n"
            "  To accept a wheel without them, pass -C torch.cuda=optional."
        )

    def _check_gpus(self, cuda: Cuda) -> None:
        """Raise if a GPU that the user has named can run none of the code."""
        built = self.binaries.variant(self.binaries.objects, self.plan.torch).archs
        wanted = merge(arch.plain for arch in (cuda.archs if cuda.archs_given else cuda.gpus))
        if not (lacking := unsupported_gpus(built, wanted)):
            for name in self.binaries.objects:
                own = self.binaries.variant([name], self.plan.torch).archs
                if lacking := unsupported_gpus(own, wanted):
                    warn(f"{name} has no code for GPU {format_archs(lacking)}")
            return
        text = (
            f"the wheel has GPU code for {format_archs(built)}, and none for "
            f"{format_archs(lacking)} ({cuda.archs_reason}). Name only GPUs that the project "
            "supports in -C torch.archs. If its code suits older ones than its own flags name, "
            "say so with -C torch.min-arch."
        )
        # An image exports TORCH_CUDA_ARCH_LIST for every build, and few packages support all of it.
        if cuda.archs_override_project or (cuda.archs_given and len(lacking) == len(wanted)):
            self._refuse(text)
        else:
            warn(text)

    def _check_headers(self, cuda: Cuda) -> None:
        """Raise if a library that torch loads was compiled against another version's headers."""
        needed = tuple(name for binary in self.binaries.objects.values() for name in binary.needed)
        loaded = [path for path in self.plan.torch.libraries if path.name.startswith(needed)]
        for library, header in VERSION_HEADERS.items():
            copy = next((path for path in loaded if path.name.startswith(f"lib{library}.")), None)
            right = _version_in(cuda.view / "include" / header)
            for used in map(Path, journal.read("version-header", self.journal_folder)):
                if copy and right and used.name == header and _version_in(used) != right:
                    self._refuse(
                        f"it was compiled with {used}, of version {_version_in(used)}, but torch "
                        f"loads {copy}, of version {right}. Unset the variable or flag that names "
                        "that folder, or make torch load that copy."
                    )

    def _refuse(self, text: str) -> None:
        if self.spec.settings.audit.value != "warn":
            raise BuildError(f"{text}\n  To get the wheel all the same, pass -C torch.audit=warn.")
        warn(text)


def _version_in(header: Path) -> str:
    return ".".join(_VERSION.findall(read_text(header))[:3])
