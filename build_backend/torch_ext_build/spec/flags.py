"""Turns a plan into flags: the launcher's rules, which CMake's imported targets also use."""

from __future__ import annotations

from pathlib import Path

from ..launcher.rewrite.gencode import flags_for
from ..launcher.rewrite.headers import TARGET_VERSION_MACRO
from ..launcher.rules import CudaRules, Rules
from .facts import VIEWS_NVCC, Interpreter, Torch, release_of
from .plan import Cuda, Plan


def definitions(torch: Torch) -> dict[str, str]:
    """Return the macros with which torch was compiled, the ABI's first."""
    pybind11 = {name: f'"{value}"' for name, value in sorted(torch.pybind11_macros.items())}
    return {"_GLIBCXX_USE_CXX11_ABI": str(int(torch.cxx11_abi)), **pybind11}


def definition_words(torch: Torch) -> list[str]:
    return [f"{name}={value}" for name, value in definitions(torch).items()]


def target_version(plan: Plan) -> dict[str, str]:
    """Return the macro that limits torch's headers to one release's stable interface, if asked."""
    if not plan.stable_abi:
        return {}
    major, minor = release_of(plan.stable_abi.value)
    return {TARGET_VERSION_MACRO: f"0x{major:02x}{minor:02x}000000000000"}


def cuda_include_dirs(cuda: Cuda) -> list[Path]:
    has_cccl_folder = release_of(cuda.toolkit.version) >= (13, 0)
    return [cuda.view / "include", *([cuda.view / "include/cccl"] if has_cccl_folder else [])]


def arch_flags(cuda: Cuda) -> list[str]:
    return flags_for(_cuda_rules(cuda)["archs"])


def site_dirs(plan: Plan) -> list[Path]:
    return sites_of(plan.target.interpreter, plan.torch)


def sites_of(python: Interpreter, torch: Torch) -> list[Path]:
    """Return the target's site-packages folders, without the source folders on its path."""
    folders = python.sys_path
    usual = [folder for folder in folders if folder.name in ("site-packages", "dist-packages")]
    return list(dict.fromkeys([*usual, torch.root.parent]))


def launcher_rules(
    plan: Plan, home: Path, *, editable: bool, maps_every_source: bool, repeatable: bool
) -> Rules:
    """Return the launcher's rules for a plan. `home` is the cache's folder for programs."""
    torch, cuda = plan.torch, plan.cuda
    pybind11 = [torch.shared_pybind11] if torch.shared_pybind11 else []
    return {
        "torch_version": torch.version,
        "torch_root": str(torch.root),
        "definitions": definitions(torch) | target_version(plan),
        "standard": torch.cxx_standard,
        "include_dirs": list(map(str, pybind11 + (cuda_include_dirs(cuda) if cuda else []))),
        # Only those with NVIDIA's wheels: a temporary folder would change the rules every build.
        "site_dirs": [str(site) for site in site_dirs(plan) if (site / "nvidia").is_dir()],
        "python_flags": (plan.target.interpreter.variables.get("CFLAGS") or "").split(),
        "debug_info": plan.debug_info,
        "editable": editable,
        "maps_every_source": maps_every_source,
        "repeatable": repeatable,
        "home": str(home),
        "precompiles_headers": plan.precompiles_headers,
        "compile_prefix": list(plan.compilers.prefix),
        "compiler_cache": plan.compilers.cache,
        "cuda": _cuda_rules(cuda) if cuda else None,
    }


def _cuda_rules(cuda: Cuda) -> CudaRules:
    return {
        "view": str(cuda.view),
        "nvcc": str(cuda.view / VIEWS_NVCC),
        "major": cuda.toolkit.major,
        "host_compiler": str(cuda.toolkit.host_compiler),
        "archs": [(arch.number, arch.suffix, arch.ptx) for arch in cuda.archs],
        "overrides_project": cuda.archs_override_project,
        "supported": [arch.number for arch in cuda.toolkit.archs],
        "has_gpu": bool(cuda.gpus),
        "has_minimum": cuda.has_minimum,
        "was_guessed": False,
        "static_runtime": not cuda.shares_runtime,
    }
