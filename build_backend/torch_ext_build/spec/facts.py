"""What discovery found out about the machine and the target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from ..payload.fit import numbers
from .archs import Arch

T = TypeVar("T")
# The real nvcc within a toolkit view. The view's bin/nvcc is a script that calls the launcher.
VIEWS_NVCC = "libexec/nvcc"


def release_of(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version."""
    return tuple(numbers(version)[:2])


@dataclass(frozen=True)
class Sourced(Generic[T]):
    """A value, and the setting or variable that it came from, as the user wrote it."""

    value: T
    source: str


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    abi: str
    sys_path: tuple[Path, ...]
    torch_dir: Path | None
    environ: Mapping[str, str] = field(repr=False, compare=False)
    install_dir: Path | None = None  # where wheels go
    variables: Mapping[str, str | None] = field(default_factory=dict)  # some of sysconfig's
    loaded: tuple[Path, ...] = ()  # mapped at start-up: the executable, then its libraries
    version: str = ""


@dataclass(frozen=True)
class Target:
    """The interpreter that will run the wheel, and why it was chosen."""

    interpreter: Interpreter
    reason: str
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    git_version: str | None
    cxx11_abi: bool
    cxx_standard: int
    cuda: str | None
    hip: str | None
    archs: tuple[Arch, ...]
    pybind11_macros: dict[str, str]
    # conda's torch bundles no pybind11, and uses the one in the environment's include folder,
    # where its own headers are too.
    shared_pybind11: Path | None = None
    libraries: tuple[Path, ...] = field(default=(), compare=False)  # mapped once it is imported
    origin: str = field(default="imported", compare=False)
    is_broken: bool = field(default=False, compare=False)  # importing it has failed

    @property
    def lib_dir(self) -> Path:
        return self.root / "lib"

    @property
    def include_dirs(self) -> list[Path]:
        folders = filter(None, (self.root / "include", self.shared_pybind11))
        return [folder / part for folder in folders for part in ("", "torch/csrc/api/include")]

    @property
    def cuda_major(self) -> int | None:
        return int(self.cuda.split(".")[0]) if self.cuda else None

    @property
    def release(self) -> tuple[int, ...]:
        return release_of(self.version)


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit. `view`, `host_compiler` and `problem` are set when it is tested."""

    root: Path
    nvcc: Path
    version: str
    archs: tuple[Arch, ...]
    reason: str
    # Where its parts lie. Builds see only the view, which gathers them.
    tool_dirs: tuple[Path, ...] = ()
    libdevice_dir: Path | None = None
    include_dirs: tuple[Path, ...] = ()
    library_dirs: tuple[Path, ...] = ()
    is_named: bool = False  # by a setting or a variable
    is_fetched: bool = False
    view: Path | None = None
    host_compiler: str | None = None
    problem: str | None = None  # why it cannot compile on this machine
    suits_system: bool = True  # if not, no other copy of its version would

    @property
    def major(self) -> int:
        return release_of(self.version)[0]

    @property
    def all_archs(self) -> list[Arch]:
        variants = (replace(arch, suffix=s) for arch in self.archs for s in ("", "a", "f"))
        return [arch for arch in variants if self.supports(arch)]

    def supports(self, arch: Arch) -> bool:
        # nvcc lists only plain names. "a" came with 9.0 and CUDA 12.0, "f" with 10.0 and 12.9.
        first_gpu, first_nvcc = {"": (0, ()), "a": (9, (12, 0)), "f": (10, (12, 9))}[arch.suffix]
        recent_enough = arch.major >= first_gpu and release_of(self.version) >= first_nvcc
        return arch.plain in self.archs and recent_enough


@dataclass(frozen=True)
class Compilers:
    """The user's compilers, each a program with its arguments."""

    cc: tuple[str, ...] = ()  # empty if there is none
    cxx: tuple[str, ...] = ("c++",)
    cache: str | None = None
    prefix: tuple[str, ...] = ()  # ccache's prefix_command, such as distcc
    is_cache_off: bool = False  # by the user


@dataclass(frozen=True)
class Resources:
    cores: int
    memory: int  # bytes


@dataclass(frozen=True)
class Facts:
    target: Target
    torch: Torch
    resources: Resources
    toolkit: Toolkit | None = None
    gpus: tuple[Arch, ...] = ()
    compilers: Compilers = field(default_factory=Compilers)
    notices: tuple[str, ...] = ()
