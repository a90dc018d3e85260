"""What a set of binaries was built for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..payload import fit
from .archs import Arch, parse_arch
from .facts import Torch


def identity(torch: Torch) -> dict[str, Any]:
    """Return the facts that tell one build of torch from another, in the stamp's format."""
    names = ("version", "git_version", "cxx11_abi", "cuda", "hip")
    return {name: getattr(torch, name) for name in names}


@dataclass(frozen=True)
class Variant:
    torch: Mapping[str, Any]  # its identity
    uses_cuda: bool = False  # device code, or calls into CUDA's libraries
    archs: tuple[Arch, ...] = ()
    stable_abi: str | None = None  # the oldest torch, if only the stable interface is used
    uses_hip: bool = False

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any]) -> Variant:
        cuda = stamp.get("cuda", {})
        archs = tuple(map(parse_arch, cuda.get("archs", ())))
        oldest, uses_hip = stamp.get("stable_abi"), stamp.get("uses_hip", False)
        return cls(stamp["torch"], cuda.get("enabled", False), archs, oldest, uses_hip)

    def incompatibility(self, torch: Torch) -> tuple[str, str] | None:
        """Return the cause and an explanation if this cannot run on `torch`, as the guard would."""
        stamp = {**vars(self), "cuda": {"enabled": self.uses_cuda}}
        return fit.incompatibility(stamp, identity(torch))
