"""What the packages of one command share: the target, its torch, its packages and the cache."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .._util.cache import cache_folder
from .._util.errors import BuildError
from .._util.files import digest_of
from ..builder.request import Request
from ..probe.gpus import visible_gpus
from ..probe.target import PRELOAD_VARIABLE, STAGE_VARIABLE
from ..probe.torch import library_sizes, probe_torch, read_torch
from ..spec import ConfigSettings
from ..spec.archs import Arch
from ..spec.facts import Interpreter, Torch
from ..spec.kernels import Kernels, parse_kernels
from ..spec.packages import PackageSettings, builtin_package_settings
from ..spec.variant import identity
from ..toolkit.sysroot import Sysroot
from ..wheel.audit.checks import Auditor
from .progress import Progress
from .sources.indexes import Routes
from .sources.installed import Installed, installed_in, needed_by
from .sources.overrides import Overrides
from .sources.receipt import Recipe
from .sources.source import Source, sources_of

_CUDA_WHEEL = re.compile(r"nvidia-.*-cu\d+")
# The packages that belong to one build of torch, and that another has no use for.
OF_TORCH = re.compile(
    r"(pytorch-)?triton(-rocm)?|cuda-toolkit|nvidia-(cuda-(cupti|nvrtc|runtime)|cublas|cudnn|cufft"
    r"|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)


@dataclass
class Workspace:
    request: Request  # the command's own, with no project
    config: ConfigSettings  # passed to every project's build
    environ: Mapping[str, str]  # the user's, with the index settings
    packages: Mapping[str, PackageSettings]
    progress: Progress
    scratch: Path
    isolated: bool
    extensions: set[str]  # the packages that are known to be built for torch
    resolves: bool  # false for `wheel`, to which dependencies do not matter
    installs: bool  # false for `wheelhouse` too, to which the installed builds do not matter
    rebuilds: bool = False  # --rebuild
    # The packages that the user has not asked to change, whose variables are therefore repeated.
    repeated: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)  # by the user's sources, or by a lock
    routes: Routes = field(default_factory=Routes)
    overrides: Overrides = field(default_factory=Overrides)
    preload: str = ""  # the staged libraries that torch will load in place of its present ones
    sysroot: Sysroot | None = None  # for --platform

    def patches_of(self, name: str) -> Mapping[str, str]:
        """Return a package's patches. Unless it is named, those of its installed build hold."""
        listed = self.packages.get(name, PackageSettings()).patches
        return listed or ({} if name in self.named else self.recipe_of(name).patches)

    def kernel_rule_of(self, name: str) -> Mapping[str, Any]:
        """Return a package's rule: the user's or ours. Unless it is named, the installed holds."""
        listed, ours = (
            table.get(name, PackageSettings()).kernel_rule
            for table in (self.packages, builtin_package_settings())
        )
        is_asked = listed != ours or name in self.named
        return listed if is_asked else self.recipe_of(name).kernel_rule or ours

    def kernels_of(self, name: str) -> Kernels | None:
        """Return the kernels to build, or None for all. Unless it is named, the installed hold."""
        text = self.packages.get(name, PackageSettings()).kernels
        text = text or ("" if name in self.named else self.recipe_of(name).kernels)
        try:
            return parse_kernels(text, self.kernel_rule_of(name))
        except ValueError as error:
            raise BuildError(f'{name} cannot get the kernels "{text}". {error}.') from None

    def edits_of(self, name: str) -> str:
        """Return the name of a setting that only a build from its source can give it, or ""."""
        return "patches" if self.patches_of(name) else "`kernels`" if self.kernels_of(name) else ""

    def declared_by_user(self, name: str) -> tuple[dict[str, str], list[str]]:
        """Return the variables and options that the user's package settings add to our own."""
        listed, ours = (
            t.get(name, PackageSettings()) for t in (self.packages, builtin_package_settings())
        )
        cuda = bool(self.torch.cuda)
        variables = listed.variables_for(cuda=cuda).items() - ours.variables_for(cuda=cuda).items()
        options = listed.options_for(cuda=cuda)
        return dict(variables), [] if options == ours.options_for(cuda=cuda) else options

    def recipe_of(self, name: str) -> Recipe:
        """Return the recipe of the installed build, which a rebuild by `install` repeats."""
        return self.installed[name].recipe if self.installs and name in self.installed else Recipe()

    def extensions_among(self, names: Iterable[str]) -> list[str]:
        """Return the names of known torch extensions, which pip could not build for this torch."""
        return [name for name in names if name in self.extensions]

    @cached_property
    def _location(self) -> tuple[Interpreter, Path]:
        target, root = self.request.locator.locate_torch()
        return target.interpreter, root

    @property
    def python(self) -> Interpreter:
        return self._location[0]

    @cached_property
    def torch(self) -> Torch:
        """The target's torch, read from its files, which is quick."""
        return read_torch(self._location[1])

    @cached_property
    def imported_torch(self) -> Torch:
        return probe_torch(*self._location)

    @cached_property
    def torch_build(self) -> str:
        """A digest of the target's torch. A vendor may build one version in several ways."""
        return digest_of(identity(self.torch), library_sizes(self.torch), self.python.abi)

    @cached_property
    def auditor(self) -> Auditor:
        return Auditor(self.torch)

    @cached_property
    def gpus(self) -> tuple[Arch, ...]:
        return visible_gpus(self.environ)[0] if self.torch.cuda else ()

    @cached_property
    def installed(self) -> dict[str, Installed]:
        return installed_in(self.python.sys_path, self.overrides)

    @cached_property
    def needs_of_torch(self) -> list[Source]:
        """What torch needs, by itself or through others, whatever is overridden."""
        declared = installed_in(self.python.sys_path)
        needed = sources_of(declared["torch"].requirements, [""]) if "torch" in declared else []
        return needed_by(declared, needed)

    @property
    def _pinned(self) -> set[str]:
        return {source.name for source in self.needs_of_torch if "==" in source.specifier}

    @cached_property
    def of_torch(self) -> set[str]:
        """The installed packages that torch pins, and NVIDIA's libraries.

        For a wheelhouse, of the latter only those that any machine with this torch has.
        """
        libraries = {
            name
            for name, each in self.installed.items()
            if name.startswith("nvidia-")
            if _CUDA_WHEEL.fullmatch(name) or "\nnvidia/" in "\n" + each.text("RECORD")
        }
        if self.resolves and not self.installs:
            declared = libraries & {source.name for source in self.needs_of_torch}
            libraries = declared or set(filter(OF_TORCH.fullmatch, libraries))  # as in NGC's images
        return libraries | (self._pinned & self.installed.keys())

    @cached_property
    def protected(self) -> dict[str, str]:
        """The versions of what must not change: torch, and what belongs to it.

        An override frees the latter. So does naming a library that torch does not pin.
        """
        torch = self.installed.get("torch")
        freed = {source.name for source in self.overrides.in_force} | self.named - self._pinned
        versions = {"torch": (torch and torch.version) or self.torch.version}
        for name, each in self.installed.items():
            if name in self.of_torch and name not in freed and each.version:
                versions[name] = each.version
            # NGC's is pytorch-triton, and ROCm's pytorch-triton-rocm.
            is_renamed = "triton" in name and "triton" not in self.installed
            if is_renamed and "triton/__init__.py" in each.file_names:
                versions["triton"] = versions[name] = each.version
        return versions

    @property
    def image_packages(self) -> set[str]:
        """The installed packages that any machine with this torch has."""
        return {*self.of_torch, *self.protected} & self.installed.keys()

    @property
    def cache(self) -> Path:
        return cache_folder(self.request.settings.cache_root)

    def slot_of(self, name: str, version: str) -> Path:
        """Return the cache's folder for the wheels of one version of a package."""
        return self.cache / "wheels" / f"{name}-{digest_of(version)[:8]}"

    def has_cached_wheel(self, name: str) -> bool:
        return any(self.cache.glob(f"wheels/{name}-{'[0-9a-f]' * 8}/*/*.whl"))

    @cached_property
    def stage(self) -> Path:
        """The staging folder. Builds and trial loads see its packages ahead of the target's."""
        (folder := self.scratch / "stage/site-packages").mkdir(parents=True)
        return folder

    @property
    def staged_environ(self) -> dict[str, str]:
        return {**self.environ, STAGE_VARIABLE: str(self.stage), PRELOAD_VARIABLE: self.preload}
