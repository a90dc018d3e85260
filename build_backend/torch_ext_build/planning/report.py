"""A plan as text for people, as JSON for scripts, and as the stamp that goes into wheels."""

from __future__ import annotations

import hashlib
import json
import os
import sysconfig
from pathlib import Path
from typing import Any

from ..model.archs import format_archs
from ..model.plan import Plan
from ..runtime import guard

REBUILD = "pip install --no-cache-dir --force-reinstall --no-deps ."
# CMake reads these only when it first configures a folder.
_TOOLCHAIN_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


def describe(plan: Plan) -> str:
    torch, cuda = plan.torch, plan.cuda
    shared = torch.shared_pybind11
    pybind11 = f"from {shared} (this torch bundles none)" if shared else "torch's own copy"
    rows = [
        ("python", f"{plan.target.interpreter.executable} ({plan.target.reason})"),
        ("torch", f"{torch.version} in {torch.root} ({torch.origin})"),
        ("C++", f"-std=c++{torch.cxx_standard} -D{plan.abi_definition} (as torch was built)"),
        ("pybind11", " ".join([pybind11, *plan.pybind11_definitions])),
    ]
    if cuda:
        toolkit = cuda.toolkit
        rows += [
            ("CUDA", f"{toolkit.version} in {toolkit.root} ({toolkit.reason})"),
            ("host compiler", f"{toolkit.host_compiler} (accepted by nvcc)"),
            ("architectures", f"{format_archs(cuda.archs)} ({cuda.archs_reason})"),
        ]
    else:
        rows.append(("CUDA", f"off: {plan.why_no_cuda}"))
    rows.append(("jobs", f"{plan.jobs.value} ({plan.jobs.source})"))
    rows.append(("compiler cache", plan.compiler_cache or "none (no ccache or sccache on PATH)"))
    rows += [("notice", notice) for notice in plan.notices]
    return "\n".join(f"  {name:<15}{text}" for name, text in rows)


def as_json(plan: Plan) -> dict[str, Any]:
    torch, cuda = plan.torch, plan.cuda
    return {
        "python": str(plan.target.interpreter.executable),
        "python_reason": plan.target.reason,
        "torch": {
            **_torch_entry(plan),
            "path": str(torch.root),
            "cxx_standard": torch.cxx_standard,
            "origin": torch.origin,
        },
        "cuda": {
            **_cuda_entry(plan),
            "home": str(cuda.toolkit.root) if cuda else None,
            "archs_reason": cuda.archs_reason if cuda else None,
        },
        "jobs": plan.jobs.value,
        "compiler_cache": plan.compiler_cache,
        "notices": list(plan.notices),
    }


def _torch_entry(plan: Plan) -> dict[str, Any]:
    names = ("version", "git_version", "cxx11_abi", "cuda", "hip")
    return {name: getattr(plan.torch, name) for name in names}


def _cuda_entry(plan: Plan) -> dict[str, Any]:
    cuda = plan.cuda
    return {
        "enabled": cuda is not None,
        "reason": plan.why_no_cuda,
        "archs": [str(arch) for arch in cuda.archs] if cuda else [],
        "toolkit": cuda.toolkit.version if cuda else None,
    }


def write_guard(folder: Path, plan: Plan, project: str, *, has_cuda_code: bool) -> None:
    """Write the guard and its stamp. A wheel without CUDA code is tied to no CUDA version."""
    cuda = _cuda_entry(plan)
    if plan.cuda and not has_cuda_code:
        cuda.update(enabled=False, reason="the project has no CUDA code", archs=[], toolkit=None)
    stamp = {
        "format": 1,
        "project": project,
        "torch": _torch_entry(plan),
        "cuda": cuda,
        "rebuild": REBUILD,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / guard.STAMP_NAME).write_text(json.dumps(stamp, indent=2) + "\n", encoding="utf-8")
    source = Path(guard.__file__).read_bytes()
    (folder / "_torch_guard.py").write_bytes(source + b"\n\n_check_torch()\n")


def build_folder_name(plan: Plan) -> str:
    """A name that changes whenever objects from an earlier build must not be reused."""
    toolkit = plan.cuda.toolkit if plan.cuda else None
    identity = [
        sysconfig.get_config_var("SOABI"),
        _torch_entry(plan),
        _cuda_entry(plan),
        toolkit and [str(toolkit.nvcc), toolkit.host_compiler],
        str(plan.torch.root),
        [os.environ.get(name) for name in _TOOLCHAIN_VARIABLES],
    ]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
    return f"torch-{'.'.join(map(str, plan.torch.release))}-{digest}"
