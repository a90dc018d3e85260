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
    archs_given: bool  # false if we chose them, in which case a project's own default wins
    archs_override_project: bool
    has_minimum: bool
    gpus: tuple[Arch, ...]  # the visible ones
    required: bool
    # Whether the toolkit has torch's CUDA major. If not, its runtime is linked statically.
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
    lacks_toolkit: bool  # CUDA is off only for want of a toolkit that could be fetched
    jobs: Sourced[int]
    jobs_given: bool
    compilers: Compilers
    debug_info: bool
    precompiles_headers: bool
    notices: tuple[str, ...]
    stable_abi: Sourced[str] | None = None  # the oldest torch to run on
