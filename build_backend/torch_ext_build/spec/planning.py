"""Makes the plan: each decision of a build, with its reason. Pure functions."""

from __future__ import annotations

import shlex

from .._util.errors import BuildError
from .arch_choice import choose_archs
from .facts import Facts, Resources, Sourced, Target, Torch, release_of
from .plan import Cuda, Plan
from .settings import Settings

GIB = 1 << 30
OLDEST_FETCHED_CUDA = 12
_ON_WORKERS = Sourced(32, "the default with workers")
_OVERRIDE = "-C torch.allow-cuda-mismatch=true"
_FETCH = ". -C torch.fetch-toolkit=on fetches a toolkit that fits"


class _NoCudaError(Exception):
    """CUDA cannot be used. The message gives the reason and the remedy."""


def may_use_cuda(settings: Settings, torch: Torch) -> bool:
    """Whether a toolkit is worth looking for."""
    forced = settings.cuda.value == "on" and settings.allow_cuda_mismatch.value and not torch.hip
    return settings.cuda.value != "off" and (torch.cuda is not None or forced)


def lacks_toolkit(settings: Settings, facts: Facts) -> bool:
    """Whether CUDA is off only for want of a working toolkit, and one could be fetched."""
    major, toolkit = facts.torch.cuda_major, facts.toolkit
    if settings.cuda.value == "off" or settings.cuda_home or (major or 0) < OLDEST_FETCHED_CUDA:
        return False
    if toolkit is None or not (toolkit.major == major or settings.allow_cuda_mismatch.value):
        return True
    is_futile = toolkit.is_fetched or (
        not toolkit.suits_system and toolkit.version == facts.torch.cuda
    )
    return toolkit.problem is not None and not is_futile


def lacks_exact_toolkit(facts: Facts) -> bool:
    """Whether fetching would give torch's exact CUDA version, which the toolkit found lacks.

    A toolkit that the user has named, or that was fetched already, is never replaced.
    """
    toolkit, torch = facts.toolkit, facts.torch
    if toolkit is None or toolkit.is_named or toolkit.is_fetched:
        return False
    return toolkit.version != torch.cuda and (torch.cuda_major or 0) >= OLDEST_FETCHED_CUDA


def fetch_command(target: Target) -> str:
    python = f"torch.python={target.interpreter.executable}"
    return shlex.join(["torch-ext-build", "toolkit", "--fetch", "-C", python])


def make_plan(settings: Settings, facts: Facts) -> Plan:
    """Return the plan, or raise BuildError if the settings demand what is not possible."""
    notices = [*facts.target.notices, *facts.notices]
    cuda, why_no_cuda, can_fetch = None, None, lacks_toolkit(settings, facts)
    try:
        cuda = _plan_cuda(settings, facts, notices)
    except _NoCudaError as reason:
        why_no_cuda = f"{reason}{_FETCH if can_fetch else ''}"
    if why_no_cuda and settings.cuda.value == "on":
        command = f"\n  To fetch it now, run: {fetch_command(facts.target)}" if can_fetch else ""
        raise BuildError(f"CUDA is required by {settings.cuda.source}, but {why_no_cuda}.{command}")
    if (oldest := settings.stable_abi) and facts.torch.release < release_of(oldest.value):
        raise BuildError(
            f"{oldest.source} asks for the stable interface of torch {oldest.value}, but torch is "
            f"{facts.torch.version}. Build with torch {oldest.value} or later."
        )
    jobs = settings.jobs or (_ON_WORKERS if settings.worker_prefix else None)
    notices += [f"each compile runs under {words[0]}"] if (words := settings.worker_prefix) else []
    return Plan(
        target=facts.target,
        torch=facts.torch,
        cuda=cuda,
        why_no_cuda=why_no_cuda,
        lacks_toolkit=can_fetch,
        jobs=jobs or _jobs_that_fit(facts.resources, facts.torch),
        jobs_given=jobs is not None,
        compilers=facts.compilers,
        debug_info=settings.debug_info.value,
        precompiles_headers=settings.precompile_headers.value,
        notices=tuple(notices),
        stable_abi=settings.stable_abi,
    )


def _plan_cuda(settings: Settings, facts: Facts, notices: list[str]) -> Cuda:
    """Return the CUDA part of the plan and add to `notices`, or raise _NoCudaError."""
    torch, toolkit = facts.torch, facts.toolkit
    if settings.cuda.value == "off":
        raise _NoCudaError(f"it was turned off by {settings.cuda.source}")
    if torch.hip:
        left = "whose GPU code is left to torch's own build"
        raise _NoCudaError(f"torch {torch.version} is a ROCm {torch.hip} build, {left}")
    if not may_use_cuda(settings, torch):
        cure = "For CUDA, install a CUDA build of torch"
        raise _NoCudaError(f"torch {torch.version} was built without CUDA. {cure}")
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
    return Cuda(
        toolkit=toolkit,
        archs=choice.archs,
        archs_reason=choice.reason,
        archs_given=settings.archs is not None,
        archs_override_project=settings.archs_override_project,
        has_minimum=settings.min_arch is not None,
        gpus=facts.gpus,
        required=settings.cuda.value == "on",
        shares_runtime=shares_runtime,
    )


def _jobs_that_fit(resources: Resources, torch: Torch) -> Sourced[int]:
    """Return the default limit on parallel jobs.

    It is only an upper bound: the launcher starts each job when there is memory for it.
    """
    gib_per_job = 2 if torch.hip else 1  # hipcc does not pass through the launcher
    jobs = max(1, min(resources.cores, resources.memory // (gib_per_job * GIB)))
    return Sourced(jobs, f"{resources.cores} cores and {resources.memory / GIB:.1f} GiB")
