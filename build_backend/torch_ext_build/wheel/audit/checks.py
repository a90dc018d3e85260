"""Checks a binary against a torch, by its symbols, its libraries and its stamp."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from ...elf.reader import ElfError, SharedObject
from ...elf.symbols import (
    PYBIND11_ID_PREFIX,
    TORCH_LIBRARY,
    cxx11_abi_of,
    demangle,
    is_stable,
    is_torch_cxx_symbol,
    torch_symbols,
)
from ...payload.fit import incompatibility
from ...payload.guard import STAMP_NAME
from ...payload.variant_loader import rejections
from ...spec.facts import Torch, release_of
from ...spec.variant import Variant, identity
from ..merged import Manifest, ManifestError, manifest_of, with_builds_for
from .findings import Finding, Verdict, unreadable

_GPU_LIBRARY = re.compile(r"_(cuda|hip|xpu)")
_RUNTIME = re.compile(r"lib(cudart|amdhip64)(?:[-.][0-9a-f]{8})?\.so\.(\d+)")
_REBUILD = "Rebuild it for this torch."
_SYSTEM_FOLDER = re.compile(r"(/usr(/local)?)?/lib(64)?(/\w+-linux-gnu)?/?")


class Auditor:
    def __init__(self, torch: Torch) -> None:
        self._torch = torch

    def audit(self, files: Mapping[str, Path], neighbours: Iterable[Path] = ()) -> list[Verdict]:
        """Return a verdict for each file that uses torch or cannot be read.

        The files and their `neighbours` may supply each other's symbols.
        """
        files, verdicts = with_builds_for(self._torch, files), []
        others = [(os.path.basename(name), path) for name, path in files.items()]
        others += [(path.name, path) for path in (*files.values(), *neighbours)]
        for name, path in files.items():
            try:
                if manifest := manifest_of(path):
                    verdicts.append(Verdict(name, (self._no_variant(Manifest.read(manifest)),)))
                elif verdict := self._verdict(name, SharedObject(path), others):
                    verdicts.append(verdict)
            except ManifestError as error:
                verdicts.append(Verdict(name, (Finding("unreadable", f"{error}."),)))
            except ElfError as error:
                verdicts.append(Verdict(name, (unreadable(error),)))
        return verdicts

    def _no_variant(self, manifest: Manifest) -> Finding:
        """Return the finding for a merged wheel that has no build for this torch."""
        torch = identity(self._torch)
        found = (incompatibility(variant["stamp"], torch) for variant in manifest.variants)
        # Report the nearest miss: "abi" and "cuda" sort before "torch-version".
        cause = min((reason[0] for reason in found if reason), default="torch-version")
        message = f"its wheel has no build for torch {self._torch.version}."
        return Finding(cause, message, tuple(rejections(manifest.variants, torch)), remedy=_REBUILD)

    def _verdict(
        self, name: str, binary: SharedObject, others: Iterable[tuple[str, Path]]
    ) -> Verdict | None:
        """Return the verdict for one binary, or None if it does not use torch."""
        binary.verify()
        wanted = torch_symbols(binary.required, binary.needed)
        libraries = list(filter(TORCH_LIBRARY.fullmatch, binary.needed))
        if not (wanted or libraries):
            return None
        missing = wanted - _exports_in(self._torch.lib_dir)
        if missing:
            # Extensions put operators of their own into torch's namespaces.
            missing -= _defined_in({path for file, path in others if file in binary.needed})
        absent = [file for file in libraries if not (self._torch.lib_dir / file).exists()]
        findings = [*self._link_findings(binary, missing, absent), *self._runtime_findings(binary)]
        causes = {finding.cause for finding in findings}
        of_stamp = self._stamp_findings(binary, stable=is_stable(wanted))
        findings += [found for found in of_stamp if found.cause not in causes]
        findings = [*(findings or self._pybind11_findings(binary)), *runpath_findings(binary)]
        return Verdict(name, tuple(findings), stable_abi=is_stable(wanted))

    def _link_findings(
        self, binary: SharedObject, missing: set[str], absent: list[str]
    ) -> Iterator[Finding]:
        """Yield findings for the wrong C++ ABI, and for missing torch libraries or symbols."""
        torch = f"torch {self._torch.version}"
        names = tuple(sorted({demangle(symbol) for symbol in missing}))
        abi = cxx11_abi_of(binary.required)
        other_abi = abi is not None and abi != self._torch.cxx11_abi
        if other_abi:
            yield Finding(
                "abi",
                f"it was compiled with _GLIBCXX_USE_CXX11_ABI={int(bool(abi))} and {torch} with "
                f"{int(self._torch.cxx11_abi)}.",
                names,
                remedy=_REBUILD,
            )
        if absent:
            yield Finding(
                "cuda" if _GPU_LIBRARY.search(absent[0]) else "torch-version",
                f"it needs {' and '.join(absent)}, which {torch} lacks.",
                () if other_abi else names,
                remedy="Rebuild it for this torch, or install the torch it was built for.",
            )
        if missing and not (other_abi or absent):
            message = f"it needs symbols that {torch} lacks."
            yield Finding("torch-version", message, names, remedy=_REBUILD)

    def _runtime_findings(self, binary: SharedObject) -> Iterator[Finding]:
        torch = self._torch
        for runtime in filter(None, map(_RUNTIME.match, binary.needed)):
            is_cuda = runtime[1] == "cudart"
            cause, name, has = (
                ("cuda", "CUDA", torch.cuda) if is_cuda else ("hip", "ROCm", torch.hip)
            )
            if release_of(has or "")[:1] != (int(runtime[2]),):
                message = (
                    f"it links the {name} {runtime[2]} runtime, and torch {torch.version} has "
                )
                message += f"{name} {has}." if has else f"no {name}."
                yield Finding(cause, message, remedy="Rebuild it to match torch.")

    def _stamp_findings(self, binary: SharedObject, *, stable: bool) -> Iterator[Finding]:
        """Yield a finding if the binary's stamp does not fit this torch.

        Every symbol can resolve even though torch's data layouts have changed.
        """
        if (path := _stamp_of(binary.path)) is None:
            return
        try:
            variant = Variant.from_stamp(json.loads(path.read_bytes()))
            if stable and not variant.stable_abi:  # the stamp is an older one, or a neighbour's
                oldest = ".".join(map(str, release_of(variant.torch["version"])))
                variant = replace(variant, stable_abi=oldest)
            found = variant.incompatibility(self._torch)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            yield Finding("unreadable", f"its {STAMP_NAME} is damaged.", remedy="Rebuild it.")
            return
        if found:
            built = f"it was built for torch {variant.torch['version']}, not {self._torch.version}"
            yield Finding(found[0], f"{built}: {found[1]}.", remedy=_REBUILD)

    def _pybind11_findings(self, binary: SharedObject) -> list[Finding]:
        """Return a warning if a binary that may pass torch's objects has another pybind11."""
        distributed = any("4c10d" in symbol for symbol in binary.required)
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


def _stamp_of(binary: Path) -> Path | None:
    """Return a binary's stamp file: beside it, in its shim package, or in its dist-info."""
    for folder in (binary.parent, binary.with_name(binary.name.partition(".")[0])):
        if os.path.isfile(folder / STAMP_NAME):
            return folder / STAMP_NAME
    for site in binary.parents[:4]:
        for stamp in site.glob(f"*.dist-info/{STAMP_NAME}"):
            with contextlib.suppress(OSError):
                listed = b"\n" + stamp.with_name("RECORD").read_bytes()
                if os.fsencode(f"\n{binary.relative_to(site)},") in listed:
                    return stamp
    return None


def runpath_findings(binary: SharedObject) -> list[Finding]:
    """Return a warning if the RUNPATH has absolute folders other than the system's."""
    fixed = [
        entry
        for entry in dict.fromkeys(binary.runpath)
        if not entry.startswith("$") and not _SYSTEM_FOLDER.fullmatch(entry)
    ]
    message = "its RUNPATH names folders of the machine that built it. Use $ORIGIN or drop them."
    return [Finding("runpath", message, tuple(fixed), fatal=False)] if fixed else []


def unstable_findings(binary: SharedObject) -> list[Finding]:
    """Return a finding that lists the torch symbols it uses outside the stable interface."""
    names = sorted({demangle(symbol) for symbol in filter(is_torch_cxx_symbol, binary.required)})
    message = (
        "it uses more of torch than the stable interface, so it would fit this torch alone. "
        "Use torch/csrc/stable in place of these, or drop the stable-abi setting."
    )
    return [Finding("stable-abi", message, tuple(names))] if names else []


@lru_cache(maxsize=1)
def _exports_in(lib_dir: Path) -> set[str]:
    return _defined_in(path for path in lib_dir.glob("*.so") if TORCH_LIBRARY.fullmatch(path.name))


def _defined_in(paths: Iterable[Path]) -> set[str]:
    defined: set[str] = set()
    for path in paths:
        with contextlib.suppress(ElfError):
            defined |= SharedObject(path).defined
    return defined
