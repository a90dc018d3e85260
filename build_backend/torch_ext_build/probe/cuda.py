"""Finds the CUDA toolkits on this machine. That needs no GPU and no driver."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.run import run
from ..spec.archs import archs_in, merge
from ..spec.facts import Interpreter, Sourced, Toolkit, release_of

USUAL_FOLDERS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda", "usr/lib/nvidia-cuda-toolkit")


class ToolkitFinder:
    def __init__(self, python: Interpreter, environ: Mapping[str, str], host: str) -> None:
        self._python, self._environ, self._host = python, environ, host
        self.notices: list[str] = []

    def named(self, setting: Sourced[str]) -> Toolkit:
        """Return the toolkit that the cuda-home setting names, or raise BuildError."""
        try:
            toolkit = self._inspect(Path(setting.value, "bin/nvcc"), setting.source)
            return replace(toolkit, is_named=True)
        except BuildError as error:
            raise BuildError(
                f"{setting.source} is {setting.value!r}, but {error}. "
                "Name the folder that holds bin/nvcc."
            ) from None

    def search(self, torch_cuda: str | None, fetched: Iterable[Path]) -> list[Toolkit]:
        """Return the toolkits to try, the best first.

        If CUDA_HOME or CUDA_PATH names one, the machine's others are ignored. Fetched toolkits
        still count, as they were fetched because the named one did not fit.
        """
        ours = self._inspect_all((root / "bin/nvcc", "fetched earlier") for root in fetched)
        ours = [replace(toolkit, is_fetched=True) for toolkit in ours]
        variables = [name for name in ("CUDA_HOME", "CUDA_PATH") if self._environ.get(name)]
        named = self._inspect_all((Path(self._environ[n], "bin/nvcc"), n) for n in variables)[:1]
        named = [replace(toolkit, is_named=True) for toolkit in named]
        found = ours if named else [*self._inspect_all(self._installed()), *ours]
        return named + sorted(found, key=lambda toolkit: _distance(toolkit.version, torch_cuda))

    def _installed(self) -> Iterator[tuple[Path, str]]:
        """Yield the path of each nvcc on this machine, with how it was found."""
        if on_path := shutil.which("nvcc", path=self._environ.get("PATH", "")):
            yield Path(on_path), "nvcc on PATH"
        for nvcc in self._python.executable.parent.glob("nvcc"):
            yield nvcc, "the target's environment"
        for folder in self._python.sys_path:
            for nvcc in sorted(folder.glob("nvidia/*/bin/nvcc")):
                yield nvcc, "the target's nvidia wheels"
        for pattern in USUAL_FOLDERS:
            for nvcc in sorted(Path("/").glob(f"{pattern}/bin/nvcc"), reverse=True):
                yield nvcc, "a usual folder"

    def _inspect_all(self, candidates: Iterable[tuple[Path, str]]) -> list[Toolkit]:
        found: dict[Path, Toolkit] = {}
        for nvcc, reason in candidates:
            try:
                if nvcc.resolve() not in found:
                    toolkit = self._inspect(nvcc.absolute(), reason)
                    found.setdefault(toolkit.nvcc.resolve(), toolkit)
            except BuildError as error:
                self.notices.append(f"passed over {reason}: {error}")
        return list(found.values())

    def _inspect(self, nvcc: Path, reason: str) -> Toolkit:
        """Return the toolkit of an nvcc, with its layout taken from `nvcc --dryrun`."""
        if not os.path.isfile(nvcc):
            raise BuildError(f"{nvcc} does not exist")
        # nvcc reads the profile beside the path that it was called by, and follows no link.
        if nvcc.resolve().name == "nvcc" and not nvcc.with_name("nvcc.profile").exists():
            nvcc = nvcc.resolve()
        result = run([nvcc, "--version"])
        version = re.search(r"release (\d+\.\d+)", result.output)
        if version is None:
            raise BuildError(f"{nvcc} gives no version ({result.error_summary})")
        archs = archs_in(run([nvcc, "--list-gpu-code"]).output)
        if not archs:
            raise BuildError(f"{nvcc} lists no GPU architectures")
        # nvcc may be a wrapper script, so only nvcc itself knows where its parts are.
        output = run([nvcc, "--dryrun", "-ccbin", self._host, "-E", "-x", "cu", os.devnull]).errors
        profile = dict(re.findall(r"(?m)^#\$ (\w+)=(.*?)\s*$", output))
        here = _normal(profile.get("_HERE_") or f"{profile.get('TOP', nvcc.parent.parent)}/bin")
        root = here.parent
        prefixes = [_normal(profile.get("TOP", root)), *sorted(root.glob("targets/*")), root]
        if root.name == "nvidia-cuda-toolkit":  # Debian spreads the rest over /usr
            prefixes.append(root.parent.parent)
        libdevice = [Path(profile.get("NVVMIR_LIBRARY_DIR", root)), root / "nvvm/libdevice"]
        libraries = _paths(profile.get("LIBRARIES", ""), "-L")
        libraries += [
            prefix / name for prefix in prefixes for name in ("lib64", "lib", "nvvm/lib64")
        ]
        return Toolkit(
            root=root,
            nvcc=here / "nvcc",
            version=version[1],
            archs=merge(arch.plain for arch in archs),
            reason=reason,
            tool_dirs=_existing([here, *(p / n for p in prefixes for n in ("bin", "nvvm/bin"))]),
            libdevice_dir=next(
                (_normal(d) for d in libdevice if any(d.glob("libdevice*.bc"))), None
            ),
            include_dirs=_existing(
                [*_paths(profile.get("INCLUDES", ""), "-I"), *(p / "include" for p in prefixes)]
            ),
            library_dirs=_existing(folder for folder in libraries if folder.name != "stubs"),
        )


def _distance(version: str, torch_cuda: str | None) -> tuple[bool, bool, int]:
    """Return a sort key: torch's own CUDA version first, then older minors, then newer ones.

    Code from a newer toolkit may call functions that torch's CUDA runtime lacks.
    """
    (major, minor), wanted = release_of(version), release_of(torch_cuda or version)
    if major != wanted[0]:
        return True, False, 0
    return False, minor > wanted[1], abs(minor - wanted[1])


def _normal(path: str | Path) -> Path:
    return Path(os.path.normpath(path))


def _paths(flags: str, option: str) -> list[Path]:
    return [
        Path(quoted or bare)
        for quoted, bare in re.findall(rf'"{option}([^"]+)"|{option}(\S+)', flags)
    ]


def _existing(folders: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))
