"""Facts about CUDA toolkits and visible GPUs. Finding a toolkit needs no GPU and no driver."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.run import run
from ..model.archs import archs_in, merge
from ..model.facts import Sourced, Toolkit, Torch

USUAL_FOLDERS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda", "usr/lib/cuda")


def find_toolkit(
    setting: Sourced[str] | None, environ: Mapping[str, str], torch: Torch, sys_path: Sequence[Path]
) -> tuple[Toolkit | None, list[str]]:
    """The toolkit the user named, else the first of torch's CUDA major, else the first."""
    if setting is not None:
        try:
            return _inspect(_nvcc_in(Path(setting.value)), setting.source), []
        except BuildError as error:
            raise BuildError(
                f"{setting.source} is {setting.value!r}, but {error}. "
                "Name the folder that holds bin/nvcc."
            ) from None
    notices: list[str] = []
    found: list[Toolkit] = []
    for nvcc, reason in _candidates(environ, sys_path):
        try:
            toolkit = _inspect(nvcc, reason)
        except BuildError as error:
            notices.append(f"passed over {reason}: {error}")
            continue
        if toolkit.major == torch.cuda_major or reason in ("CUDA_HOME", "CUDA_PATH"):
            return toolkit, notices
        found.append(toolkit)
    return (found[0] if found else None), notices


def _nvcc_in(root: Path) -> Path:
    return root / "bin" / "nvcc"


def _candidates(environ: Mapping[str, str], sys_path: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if environ.get(variable):
            yield _nvcc_in(Path(environ[variable]).absolute()), variable
    if on_path := shutil.which("nvcc", path=environ.get("PATH", "")):
        yield Path(on_path).absolute(), "nvcc on PATH"
    for nvcc in wheel_paths(sys_path, "bin/nvcc"):
        yield nvcc, "the target's nvidia wheels"
    for pattern in USUAL_FOLDERS:
        for nvcc in sorted(Path("/").glob(f"{pattern}/bin/nvcc"), reverse=True):
            yield nvcc, "a usual folder"


def wheel_paths(sys_path: Sequence[Path], inner: str) -> list[Path]:
    """`nvidia` is a namespace package, so its parts may lie in several folders."""
    return [path for folder in sys_path for path in sorted(folder.glob(f"nvidia/*/{inner}"))]


def _inspect(nvcc: Path, reason: str) -> Toolkit:
    if not os.path.isfile(nvcc):
        raise BuildError(f"{nvcc} does not exist")
    answer = run([nvcc, "--version"])
    version = re.search(r"release (\d+\.\d+)", answer.output)
    if version is None:
        raise BuildError(f"{nvcc} gives no version ({answer.error_summary})")
    archs = archs_in(run([nvcc, "--list-gpu-code"]).output)
    if not archs:
        raise BuildError(f"{nvcc} lists no GPU architectures")
    # nvcc may be a wrapper script, so only nvcc itself knows where its toolkit is.
    profile = run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]).errors
    top = re.search(r"^#\$ TOP=(.+)$", profile, re.MULTILINE)
    root = Path(os.path.normpath(top[1].strip())) if top else nvcc.resolve().parent.parent
    includes = [*_profile_paths(profile, "INCLUDES", "-I"), root / "include"]
    includes += [folder / "cccl" for folder in includes]
    libraries = [*_profile_paths(profile, "LIBRARIES", "-L"), root / "lib64", root / "lib"]
    return Toolkit(
        root=root,
        nvcc=_nvcc_in(root) if _nvcc_in(root).is_file() else nvcc,
        version=version[1],
        archs=merge(arch.plain for arch in archs),
        reason=reason,
        include_dirs=_existing(includes),
        library_dirs=_existing([folder for folder in libraries if folder.name != "stubs"]),
    )


def _profile_paths(profile: str, variable: str, flag: str) -> list[Path]:
    lines = "".join(re.findall(rf"^#\$ {variable}=(.*)$", profile, re.MULTILINE))
    return [Path(path) for path in re.findall(rf'"{flag}([^"]+)"', lines)]


def _existing(folders: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def with_host_compiler(
    toolkit: Toolkit, cxx: str, cxx_standard: int, environ: Mapping[str, str]
) -> Toolkit:
    """Ask nvcc itself which compiler it accepts: the project's, else another g++ on PATH."""
    named = environ.get("CUDAHOSTCXX") or environ.get("NVCC_CCBIN")
    others = (shutil.which(f"g++-{n}", path=environ.get("PATH")) for n in range(20, 8, -1))
    compilers = [named] if named else [cxx, *filter(None, others)]
    complaints = []
    for compiler in compilers:
        flags = ["-ccbin", compiler, f"-std=c++{cxx_standard}", "-E", "-x", "cu"]
        answer = run([toolkit.nvcc, *flags, os.devnull], env=environ)
        if answer.ok:
            return replace(toolkit, host_compiler=shutil.which(compiler) or compiler)
        complaints.append(answer.error_summary.split(" The nvcc flag ")[0].split("#error -- ")[-1])
    return replace(
        toolkit,
        problem=f"nvcc {toolkit.version} cannot compile with {compilers[0]} ({complaints[0]}). "
        "Install a compiler that it accepts and set CUDAHOSTCXX to it",
    )
