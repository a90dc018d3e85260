"""What a set of binaries was built for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..runtime import guard
from .archs import Arch, parse_arch
from .facts import Torch


def identity(torch: Torch) -> dict[str, Any]:
    """Return the facts that tell one build of torch from another, as the stamp spells them."""
    names = ("version", "git_version", "cxx11_abi", "cuda", "hip")
    return {name: getattr(torch, name) for name in names}


@dataclass(frozen=True)
class Variant:
    torch: Mapping[str, Any]  # its identity
    uses_cuda: bool = False  # device code, or calls into CUDA's libraries
    archs: tuple[Arch, ...] = ()

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any]) -> Variant:
        cuda = stamp.get("cuda", {})
        archs = tuple(map(parse_arch, cuda.get("archs", ())))
        return cls(stamp["torch"], cuda.get("enabled", False), archs)

    def incompatibility(self, torch: Torch) -> tuple[str, str] | None:
        """Return the cause and an explanation if this cannot run on `torch`, as the guard would."""
        stamp = {"torch": self.torch, "cuda": {"enabled": self.uses_cuda}}
        return guard.incompatibility(stamp, identity(torch))
