"""Whether a binary fits a torch, judged by its symbols and libraries and not by its labels."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..binary.elf import ElfError, SharedObject
from ..binary.symbols import (
    PYBIND11_ID_PREFIX,
    TORCH_LIBRARY,
    cxx11_abi_of,
    demangle,
    is_torch_symbol,
)
from ..model.facts import Torch
from ..model.variant import Variant
from ..runtime.guard import STAMP_NAME

_GPU_LIBRARY = re.compile(r"_(cuda|hip|xpu)")
_CUDA_RUNTIME = re.compile(r"libcudart(?:[-.][0-9a-f]{8})?\.so\.(\d+)")
_SYSTEM_FOLDER = re.compile(r"(/usr(/local)?)?/lib(64)?(/\w+-linux-gnu)?/?")
_SYMBOLS_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    cause: str  # abi, torch-version, cuda, runpath, pybind11, unreadable or load
    message: str
    details: tuple[str, ...] = ()  # demangled symbols, or RUNPATH entries
    fatal: bool = True

    def describe(self) -> list[str]:
        shown, hidden = (self.details[:_SYMBOLS_SHOWN], len(self.details) - _SYMBOLS_SHOWN)
        return [
            f"{'' if self.fatal else 'warning: '}{self.cause}: {self.message}",
            *(f"  {detail}" for detail in shown),
            *([f"  and {hidden} more"] if hidden > 0 else []),
        ]


@dataclass(frozen=True)
class Verdict:
    """The result for one binary that uses torch."""

    name: str
    findings: tuple[Finding, ...]

    @property
    def fits(self) -> bool:
        return not any(finding.fatal for finding in self.findings)

    def describe(self) -> str:
        lines = [line for finding in self.findings for line in finding.describe()]
        return "\n      ".join([f"{'ok  ' if self.fits else 'FAIL'}  {self.name}", *lines])


class Auditor:
    def __init__(self, torch: Torch) -> None:
        self._torch = torch

    def audit(self, files: dict[str, Path], neighbours: Iterable[Path] = ()) -> list[Verdict]:
        """Judge the named files. They and their neighbours may supply each other's symbols."""
        verdicts = []
        for name, path in files.items():
            try:
                findings = self._findings(SharedObject(path), [*files.values(), *neighbours])
            except ElfError as error:
                findings = [Finding("unreadable", f"{error}. Rebuild it or fetch it again.")]
            if findings is not None:
                verdicts.append(Verdict(name, tuple(findings)))
        return verdicts

    @cached_property
    def _exports(self) -> set[str]:
        paths = self._torch.lib_dir.glob("*.so")
        return _defined_in(path for path in paths if TORCH_LIBRARY.fullmatch(path.name))

    def _findings(self, binary: SharedObject, others: Sequence[Path]) -> list[Finding] | None:
        wanted = set(filter(is_torch_symbol, binary.symbols.required))
        libraries = list(filter(TORCH_LIBRARY.fullmatch, binary.needed))
        if not (wanted or libraries):
            return None
        missing = wanted - self._exports
        if missing:
            # Extensions put operators of their own into torch's namespaces.
            missing -= _defined_in(path for path in others if path.name in binary.needed)
        absent = [name for name in libraries if not (self._torch.lib_dir / name).exists()]
        findings = [*self._link_findings(binary, missing, absent), *self._runtime_findings(binary)]
        causes = {finding.cause for finding in findings}
        findings += [found for found in self._stamp_findings(binary) if found.cause not in causes]
        return [*(findings or self._pybind11_findings(binary)), *runpath_findings(binary)]

    def _link_findings(
        self, binary: SharedObject, missing: set[str], absent: list[str]
    ) -> Iterator[Finding]:
        torch = f"torch {self._torch.version}"
        names = tuple(sorted({demangle(symbol) for symbol in missing}))
        abi = cxx11_abi_of(binary.symbols.required)
        other_abi = abi is not None and abi != self._torch.cxx11_abi
        if other_abi:
            yield Finding(
                "abi",
                f"it was compiled with _GLIBCXX_USE_CXX11_ABI={int(bool(abi))} and {torch} with "
                f"{int(self._torch.cxx11_abi)}. Rebuild it for this torch.",
                names,
            )
        if absent:
            yield Finding(
                "cuda" if _GPU_LIBRARY.search(absent[0]) else "torch-version",
                f"it needs {' and '.join(absent)}, which {torch} lacks. "
                "Rebuild it for this torch, or install the torch it was built for.",
                () if other_abi else names,
            )
        if missing and not (other_abi or absent):
            message = f"it needs symbols that {torch} lacks. Rebuild it for this torch."
            yield Finding("torch-version", message, names)

    def _runtime_findings(self, binary: SharedObject) -> Iterator[Finding]:
        for runtime in filter(None, map(_CUDA_RUNTIME.match, binary.needed)):
            if int(runtime[1]) != self._torch.cuda_major:
                has = f"CUDA {self._torch.cuda}" if self._torch.cuda else "no CUDA"
                yield Finding(
                    "cuda",
                    f"it links the CUDA {runtime[1]} runtime, and torch {self._torch.version} has "
                    f"{has}. Rebuild it to match torch.",
                )

    def _stamp_findings(self, binary: SharedObject) -> Iterator[Finding]:
        """Compare the stamp with this torch, as symbols can resolve though layouts have changed."""
        own_folder = binary.path.with_name(binary.path.name.partition(".")[0])
        paths = (folder / STAMP_NAME for folder in (binary.path.parent, own_folder))
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            return
        try:
            variant = Variant.from_stamp(json.loads(path.read_bytes()))
            found = variant.incompatibility(self._torch)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            yield Finding("unreadable", f"its {STAMP_NAME} is damaged. Rebuild it.")
            return
        if found:
            built = f"it was built for torch {variant.torch['version']}, not {self._torch.version}"
            yield Finding(found[0], f"{built}: {found[1]}. Rebuild it for this torch.")

    def _pybind11_findings(self, binary: SharedObject) -> list[Finding]:
        distributed = any("4c10d" in symbol for symbol in binary.symbols.required)
        if not (distributed or "libtorch_python.so" in binary.needed):
            return []
        ours = binary.text_starting(PYBIND11_ID_PREFIX)
        if ours is None or ours == self._torch_pybind11:
            return []
        message = (
            "its pybind11 is not torch's, so tensors can cross its binding but objects such as "
            "ProcessGroup cannot. If they must, rebuild it with the one that torch has."
        )
        details = (f"its own: {ours}", f"torch's: {self._torch_pybind11}")
        return [Finding("pybind11", message, details, fatal=False)]

    @cached_property
    def _torch_pybind11(self) -> str | None:
        bindings = SharedObject(self._torch.lib_dir / "libtorch_python.so")
        return bindings.text_starting(PYBIND11_ID_PREFIX)


def runpath_findings(binary: SharedObject) -> list[Finding]:
    fixed = [
        entry
        for entry in dict.fromkeys(binary.runpath)
        if not entry.startswith("$") and not _SYSTEM_FOLDER.fullmatch(entry)
    ]
    message = "its RUNPATH names folders of the machine that built it. Use $ORIGIN or drop them."
    return [Finding("runpath", message, tuple(fixed))] if fixed else []


def _defined_in(paths: Iterable[Path]) -> set[str]:
    defined: set[str] = set()
    for path in paths:
        with contextlib.suppress(ElfError):
            defined |= SharedObject(path).symbols.defined
    return defined
