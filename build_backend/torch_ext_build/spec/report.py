"""A plan as text for people, and as JSON for scripts."""

from __future__ import annotations

from typing import Any

from .archs import format_archs
from .flags import definition_words
from .plan import Plan
from .planning import fetch_command
from .variant import identity


def describe(plan: Plan) -> str:
    torch, cuda = plan.torch, plan.cuda
    shared = torch.shared_pybind11
    pybind11 = f"from {shared} (this torch bundles none)" if shared else "torch's own copy"
    abi, *macros = definition_words(torch)
    rows = [
        ("python", f"{plan.target.interpreter.executable} ({plan.target.reason})"),
        ("torch", f"{torch.version} in {torch.root} ({torch.origin})"),
        ("C++", f"-std=c++{torch.cxx_standard} -D{abi} (as torch was built)"),
        ("pybind11", " ".join([pybind11, *macros])),
    ]
    if oldest := plan.stable_abi:
        rows.append(("stable ABI", f"torch {oldest.value} and later ({oldest.source})"))
    if cuda:
        toolkit = cuda.toolkit
        rows += [
            ("CUDA", f"{toolkit.version} in {toolkit.root} ({toolkit.reason})"),
            ("toolkit view", str(cuda.view)),
            ("host compiler", f"{toolkit.host_compiler} (accepted by nvcc)"),
            ("architectures", f"{format_archs(cuda.archs)} ({cuda.archs_reason})"),
        ]
    else:
        rows.append(("CUDA", f"off: {plan.why_no_cuda}"))
    if plan.lacks_toolkit:
        rows.append(("to fetch it", fetch_command(plan.target)))
    rows.append(("jobs", f"{plan.jobs.value} ({plan.jobs.source})"))
    no_cache = "none (no ccache or sccache on PATH, or CCACHE_DISABLE is set)"
    rows.append(("compiler cache", plan.compilers.cache or no_cache))
    rows += [("notice", notice) for notice in plan.notices]
    return "\n".join(f"  {name:<15}{text}" for name, text in rows)


def as_json(plan: Plan) -> dict[str, Any]:
    torch, cuda = plan.torch, plan.cuda
    return {
        "python": str(plan.target.interpreter.executable),
        "python_reason": plan.target.reason,
        "torch": {
            **identity(torch),
            "path": str(torch.root),
            "cxx_standard": torch.cxx_standard,
            "origin": torch.origin,
        },
        "cuda": {
            "enabled": cuda is not None,
            "reason": plan.why_no_cuda,
            "archs": [str(arch) for arch in cuda.archs] if cuda else [],
            "toolkit": cuda.toolkit.version if cuda else None,
            "view": str(cuda.view) if cuda else None,
            "home": str(cuda.toolkit.root) if cuda else None,
            "archs_reason": cuda.archs_reason if cuda else None,
        },
        "stable_abi": plan.stable_abi.value if plan.stable_abi else None,
        "jobs": plan.jobs.value,
        "compiler_cache": plan.compilers.cache,
        "notices": list(plan.notices),
    }
