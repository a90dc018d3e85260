"""Every decision of a build, each with its reason."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .archs import Arch
from .facts import Sourced, Target, Toolkit, Torch


@dataclass(frozen=True)
class Cuda:
    toolkit: Toolkit
    archs: tuple[Arch, ...]
    archs_reason: str
    include_dirs: tuple[Path, ...]
    # torch has loaded the runtime of its own major. Any other must be linked statically.
    shares_runtime: bool


@dataclass(frozen=True)
class Plan:
    target: Target
    torch: Torch
    cuda: Cuda | None
    why_no_cuda: str | None
    jobs: Sourced[int]
    compiler_cache: str | None
    notices: tuple[str, ...]

    @property
    def abi_definition(self) -> str:
        return f"_GLIBCXX_USE_CXX11_ABI={int(self.torch.cxx11_abi)}"

    @property
    def pybind11_definitions(self) -> list[str]:
        return [f'{name}="{value}"' for name, value in sorted(self.torch.pybind11_macros.items())]
