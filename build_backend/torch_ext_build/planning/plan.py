"""Every decision of a build, each with its reason. Pure: facts and settings in, a plan out."""

from __future__ import annotations

from .._util.errors import BuildError
from ..config.settings import Settings
from ..model.facts import Facts, Resources, Sourced, Torch
from ..model.plan import Cuda, Plan
from .arch_choice import choose_archs

GIB = 1 << 30
# Peak memory of one compiler process on sources that include all of torch.
_MEMORY_PER_JOB = {"C++": 2 * GIB, "CUDA": 4 * GIB}
_OVERRIDE = "-C torch.allow-cuda-mismatch=true"


class _NoCudaError(Exception):
    """Why CUDA cannot be used, and the cure."""


def may_use_cuda(settings: Settings, torch: Torch) -> bool:
    """Whether a toolkit is worth looking for."""
    forced = settings.cuda.value == "on" and settings.allow_cuda_mismatch.value and not torch.hip
    return settings.cuda.value != "off" and (torch.cuda is not None or forced)


def make_plan(settings: Settings, facts: Facts) -> Plan:
    notices = [*facts.target.notices, *facts.notices]
    cuda, why_no_cuda = None, None
    try:
        cuda = _plan_cuda(settings, facts, notices)
    except _NoCudaError as reason:
        if settings.cuda.value == "on":
            raise BuildError(f"CUDA is required by {settings.cuda.source}, but {reason}.") from None
        why_no_cuda = str(reason)
    jobs = settings.jobs or _jobs_that_fit(facts.resources, "CUDA" if cuda else "C++")
    return Plan(
        facts.target, facts.torch, cuda, why_no_cuda, jobs, facts.compiler_cache, tuple(notices)
    )


def _plan_cuda(settings: Settings, facts: Facts, notices: list[str]) -> Cuda:
    torch, toolkit = facts.torch, facts.toolkit
    if settings.cuda.value == "off":
        raise _NoCudaError(f"it was turned off by {settings.cuda.source}")
    if not may_use_cuda(settings, torch):
        kind = f"is a ROCm {torch.hip} build" if torch.hip else "was built without CUDA"
        raise _NoCudaError(f"torch {torch.version} {kind}. For CUDA, install a CUDA build of torch")
    wanted = f"CUDA {torch.cuda_major} toolkit" if torch.cuda else "CUDA toolkit"
    if toolkit is None:
        raise _NoCudaError(f"no nvcc was found. Install a {wanted}, or set CUDA_HOME to one")
    shares_runtime = toolkit.major == torch.cuda_major
    versions = (
        f"nvcc is CUDA {toolkit.version} ({toolkit.reason}) and torch {torch.version} "
        f"was built {f'with CUDA {torch.cuda}' if torch.cuda else 'without CUDA'}"
    )
    if not (shares_runtime or settings.allow_cuda_mismatch.value):
        raise _NoCudaError(f"{versions}. Set CUDA_HOME to a {wanted}, or pass {_OVERRIDE}")
    if toolkit.problem:
        raise _NoCudaError(toolkit.problem)
    if toolkit.version != torch.cuda:
        allowed = f"allowed by {settings.allow_cuda_mismatch.source}"
        notices.append(f"{versions}: {'the same major version' if shares_runtime else allowed}")
    choice = choose_archs(settings, toolkit, facts.gpus, torch.archs)
    if not choice.archs:
        details = "".join(f"; {notice}" for notice in choice.notices)
        raise _NoCudaError(
            f"no GPU architecture is left to build for ({choice.reason}{details}). "
            "Name some with -C torch.archs=... or TORCH_CUDA_ARCH_LIST"
        )
    notices += choice.notices
    # The wheels supply what a slim toolkit lacks, such as the cuBLAS headers that ATen includes.
    include_dirs = toolkit.include_dirs + (facts.wheel_include_dirs if shares_runtime else ())
    return Cuda(toolkit, choice.archs, choice.reason, include_dirs, shares_runtime)


def _jobs_that_fit(resources: Resources, language: str) -> Sourced[int]:
    per_job = _MEMORY_PER_JOB[language]
    jobs = max(1, min(resources.cores, resources.memory // per_job))
    return Sourced(
        jobs,
        f"{resources.cores} cores and {resources.memory / GIB:.1f} GiB, "
        f"at {per_job // GIB} GiB a {language} job",
    )
