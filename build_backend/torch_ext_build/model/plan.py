"""Every decision of a build, each with its reason."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .archs import Arch
from .facts import Compilers, Sourced, Target, Toolkit, Torch


@dataclass(frozen=True)
class Cuda:
    toolkit: Toolkit
    archs: tuple[Arch, ...]
    archs_reason: str
    archs_given: bool  # false for a guess, to which a project's own default is preferred
    archs_override_project: bool
    has_gpu: bool
    required: bool
    # torch has loaded the runtime of its own major. Any other must be linked statically.
    shares_runtime: bool

    @property
    def view(self) -> Path:
        return self.toolkit.view or self.toolkit.root


@dataclass(frozen=True)
class Plan:
    target: Target
    torch: Torch
    cuda: Cuda | None
    why_no_cuda: str | None
    lacks_toolkit: bool  # whether that is the only reason
    jobs: Sourced[int]
    jobs_given: bool
    compilers: Compilers
    debug_info: bool
    precompiles_headers: bool
    notices: tuple[str, ...]
    stable_abi: Sourced[str] | None = None  # the oldest torch to run on
