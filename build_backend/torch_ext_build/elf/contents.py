"""Describes a build's binaries from their own bytes: their use of torch, CUDA and each other."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from ..spec.archs import Arch, merge
from ..spec.facts import Torch
from ..spec.variant import Variant, identity
from .reader import ElfError, SharedObject
from .symbols import (
    TORCH_LIBRARY,
    cxx11_abi_of,
    is_stable,
    is_torch_cxx_symbol,
    is_torch_symbol,
    torch_symbols,
)

CUDA_LIBRARY = re.compile(
    r"lib(cuda|cudart|cublas\w*|cudnn\w*|cufft|curand|cusolver|cusparse\w*|nvrtc|nccl|nvshmem\w*"
    r"|c10_cuda|torch_cuda)[-.]"
)
_HIP_LIBRARY = re.compile(r"lib(amdhip64|hip\w+|roc\w+|c10_hip|torch_hip)[-.]")


class Binaries:
    """Shared objects, by their path under one root."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.objects: dict[str, SharedObject] = {}
        for name, path in files.items():
            with contextlib.suppress(ElfError):  # the audit reports it
                binary = SharedObject(path)
                binary.verify()
                self.objects[name] = binary
        self._by_file: dict[str, list[SharedObject]] = {}
        self.users: dict[str, list[str]] = {}  # the binaries that link each file name
        for name, binary in self.objects.items():
            self._by_file.setdefault(binary.path.name, []).append(binary)
            for needed in binary.needed:
                self.users.setdefault(needed, []).append(name)

    def uses_torch(self, name: str) -> bool:
        """Whether a binary, or a library of the same build that it links, needs torch."""
        return any(
            any(map(TORCH_LIBRARY.fullmatch, binary.needed))
            or any(map(is_torch_symbol, binary.required))
            for binary in self._with_dependencies([name])
        )

    def links_torch(self, name: str) -> bool:
        """Whether it names torch's libraries or is tied to torch, as against an optional bridge."""
        needed = (each for binary in self._with_dependencies([name]) for each in binary.needed)
        return any(map(TORCH_LIBRARY.fullmatch, needed)) or self.is_tied_to_torch(name)

    def is_tied_to_torch(self, name: str) -> bool:
        """Whether it uses torch's C++ or Python interface, and so fits only one minor release."""
        binaries = self._with_dependencies([name])
        return any(any(map(is_torch_cxx_symbol, b.required)) for b in binaries)

    def is_dependency(self, name: str) -> bool:
        """Whether another of these binaries links it."""
        return PurePosixPath(name).name in self.users

    def init_functions(self, name: str) -> set[str]:
        return {s for s in self.objects[name].defined if s.startswith("PyInit_")}

    def is_module(self, name: str) -> bool:
        """Whether Python can import it, as against a library of operators."""
        return f"PyInit_{module_name(name).rpartition('.')[2]}" in self.init_functions(name)

    def is_stable(self, names: Iterable[str]) -> bool:
        """Whether they use torch, and only its stable interface."""
        each = (torch_symbols(b.required, b.needed) for b in self._with_dependencies(names))
        return is_stable(set().union(*each))

    def variant(self, names: Collection[str], torch: Torch, oldest: str | None = None) -> Variant:
        """Return what these binaries were built for.

        `oldest` is the oldest torch that the build has aimed at. It counts only if they use nothing
        but the stable interface.
        """
        binaries = self._with_dependencies(names)
        archs = archs_of(binaries)
        links_cuda = any(any(map(CUDA_LIBRARY.match, binary.needed)) for binary in binaries)
        abi = cxx11_abi_of({symbol for binary in binaries for symbol in binary.required})
        built_for = {**identity(torch), "cxx11_abi": torch.cxx11_abi if abi is None else abi}
        stable_abi = oldest if self.is_stable(names) else None
        needed = (name for binary in binaries for name in binary.needed)
        uses_hip = bool(torch.hip) and any(map(_HIP_LIBRARY.match, needed))
        return Variant(built_for, bool(archs) or links_cuda, archs, stable_abi, uses_hip)

    def _with_dependencies(self, names: Iterable[str]) -> list[SharedObject]:
        """Return these binaries, and all of the same build that they link."""
        found = [self.objects[name] for name in names]
        seen = set(found)
        for binary in found:  # grows as it goes
            needed = (each for file in binary.needed for each in self._by_file.get(file, ()))
            found += (new := [other for other in needed if other not in seen])
            seen.update(new)
        return found


def archs_of(binaries: Iterable[SharedObject]) -> tuple[Arch, ...]:
    return merge(
        Arch(number // 10, number % 10, suffix, ptx=kind == "compute")
        for binary in binaries
        for kind, number, suffix in binary.device_code
        if kind != "lto"
    )


def module_name(name: str) -> str:
    """Return the dotted name under which Python would import this path."""
    path = PurePosixPath(name)
    return ".".join([*path.parent.parts, path.name.partition(".")[0]]).removesuffix(".__init__")


def libraries_of(folder: Path) -> set[str]:
    """Return the names of the libraries in a folder, and of those that they need."""
    names = set()
    for path in folder.glob("*.so*"):
        with contextlib.suppress(ElfError):
            names |= {path.name, *SharedObject(path).needed}
    return names
