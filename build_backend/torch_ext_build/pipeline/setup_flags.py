"""Applies the plan to one setuptools Extension: its ABI, standard, architectures and RUNPATH."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..model.archs import Arch, format_archs, merge, parse_arch_list
from ..model.plan import Cuda, Plan

_ABI_MACRO = "_GLIBCXX_USE_CXX11_ABI"
_STANDARD = re.compile(r"(?:^|(?<=std=))(c|gnu)\+\+(98|03|0x|11|1y|14|1z|17|2a|20)\b")
_DRAFTS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20}
_ARCH_OPTION = re.compile(r"-(gencode|arch|code|-generate-code|-gpu-architecture|-gpu-code)(=| |$)")
_RPATH_OPTION = re.compile(r"-Wl,(?:--enable-new-dtags,)?(?:-R|--?rpath)[,=]?(/[^,]*)")


@dataclass
class Corrections:
    archs: tuple[Arch, ...] = ()  # what its .cu files are compiled for
    notices: list[str] = field(default_factory=list)


def links_torch(extension: Any, plan: Plan) -> bool:
    in_torch = (Path(folder).is_relative_to(plan.torch.root) for folder in extension.include_dirs)
    return "c10" in extension.libraries or any(in_torch)


def has_cuda_sources(extension: Any) -> bool:
    return any(os.fspath(source).endswith(".cu") for source in extension.sources)


def without_fixed_rpaths(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if not _RPATH_OPTION.fullmatch(flag)]


def apply_plan(extension: Any, plan: Plan, source_root: Path, *, force_archs: bool) -> Corrections:
    """Change `extension` in place. Its lists are replaced, as projects share them."""
    done = Corrections()
    given = extension.extra_compile_args
    by_tool = dict(given) if isinstance(given, dict) else {"cxx": given, "nvcc": given}
    for tool in ("cxx", "nvcc"):
        flags = [_corrected(flag, plan, done) for flag in by_tool.get(tool) or []]
        by_tool[tool] = flags + [
            f"-D{d}" for d in (plan.abi_definition, *plan.pybind11_definitions)
        ]
    if not any(flag.startswith("-std=") for flag in by_tool["cxx"]):
        by_tool["cxx"].append(f"-std=c++{plan.torch.cxx_standard}")
    by_tool["cxx"] += [
        f"-ffile-prefix-map={source_root}=.",
        f"-ffile-prefix-map={plan.torch.root}=torch",
    ]
    for name, value in extension.define_macros:
        if name == _ABI_MACRO:
            _corrected(f"-D{name}={1 if value is None else value}", plan, done)
    extension.define_macros = [m for m in extension.define_macros if m[0] != _ABI_MACRO]

    # torch's headers go first, so that no other pybind11 hides its own.
    includes = [*plan.torch.include_dirs, *extension.include_dirs]
    if plan.cuda:
        includes += plan.cuda.include_dirs
        _link_cuda_libraries(extension, plan.cuda)
        if has_cuda_sources(extension):
            by_tool["nvcc"] = _nvcc_flags(by_tool["nvcc"], plan.cuda, force_archs, done)
    extension.include_dirs = list(dict.fromkeys(map(os.fspath, includes)))
    keep_table = isinstance(given, dict) or has_cuda_sources(extension)
    extension.extra_compile_args = by_tool if keep_table else by_tool["cxx"]
    _make_runpath_relative(extension, plan, done)
    done.notices = list(dict.fromkeys(done.notices))
    return done


def _corrected(flag: str, plan: Plan, done: Corrections) -> str:
    def at_least_torchs(match: re.Match[str]) -> str:
        year = _DRAFTS[match[2]] if match[2] in _DRAFTS else int(match[2])
        return match[0] if year >= plan.torch.cxx_standard else f"{match[1]}++{standard}"

    standard = plan.torch.cxx_standard
    fixed = _STANDARD.sub(
        at_least_torchs, re.sub(rf"{_ABI_MACRO}(=\d)?", plan.abi_definition, flag)
    )
    if fixed != flag:
        done.notices.append(f"replaced {flag} with {fixed}, as torch {plan.torch.version} needs")
    return fixed


def _nvcc_flags(flags: list[str], cuda: Cuda, force_archs: bool, done: Corrections) -> list[str]:
    others, own = _split_arch_flags(flags)
    usable = tuple(arch for arch in own if cuda.toolkit.supports(arch))
    # A project that names its architectures, such as 9.0a, may compile for no others.
    done.archs = usable if usable and not force_archs else cuda.archs
    if own and done.archs == own:
        done.notices.append(
            f"kept its own architectures, {format_archs(own)}; -C torch.archs overrides"
        )
    elif own:
        why = cuda.archs_reason if force_archs else f"what nvcc {cuda.toolkit.version} can compile"
        done.notices.append(
            f"replaced its architectures {format_archs(own)} with {format_archs(done.archs)}: {why}"
        )
    if not any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in others):
        others += ["-ccbin", str(cuda.toolkit.host_compiler)]
    return others + [flag for arch in done.archs for flag in arch.nvcc_flags]


def _split_arch_flags(flags: list[str]) -> tuple[list[str], tuple[Arch, ...]]:
    others: list[str] = []
    own: list[Arch] = []
    remaining = iter(flags)
    for flag in remaining:
        option = _ARCH_OPTION.match(flag)
        if option is None:
            others.append(flag)
            continue
        value = flag[option.end() :] or next(remaining, "")
        try:
            own += [entry for entry in parse_arch_list(value) if isinstance(entry, Arch)]
        except ValueError:  # such as code=lto_90, which only nvcc can judge
            others += [flag] if option[2] else [flag, value]
    return others, merge(own)


def _link_cuda_libraries(extension: Any, cuda: Cuda) -> None:
    """Toolkits made of pip wheels lack the unversioned names that -lcudart or -lcublas need."""
    folders = [*cuda.toolkit.library_dirs, *(d.parent / "lib" for d in cuda.include_dirs)]
    libraries = []
    for name in extension.libraries:
        found = [path for folder in folders for path in sorted(folder.glob(f"lib{name}.so*"))]
        if name == "cudart" and not cuda.shares_runtime:
            found = [path for folder in folders for path in folder.glob("libcudart_static.a")]
            libraries += ["cudart_static", "dl", "rt", "pthread"]
        elif found and name.startswith(("cu", "nv", "nccl")):
            libraries.append(f":{found[0].name}")
        else:
            libraries.append(name)
            continue
        extension.library_dirs = [*extension.library_dirs, *(str(p.parent) for p in found[:1])]
    extension.libraries = libraries


def _make_runpath_relative(extension: Any, plan: Plan, done: Corrections) -> None:
    def is_kept(folder: str) -> bool:
        if Path(folder).is_relative_to(plan.torch.root):
            done.notices.append(f"left {folder} out of its RUNPATH")
            return False
        return True

    extension.runtime_library_dirs = list(filter(is_kept, extension.runtime_library_dirs))
    extension.extra_link_args = [
        flag
        for flag in extension.extra_link_args
        if (rpath := _RPATH_OPTION.fullmatch(flag)) is None or is_kept(rpath[1])
    ]
    # With torch in the same site-packages, the module loads even before torch is imported.
    up = "../" * extension.name.replace("/", ".").count(".")
    extension.extra_link_args.append(f"-Wl,-rpath,$ORIGIN/{up}torch/lib")
