"""The environment variables by which any build system finds torch, CUDA and the job count."""

from __future__ import annotations

import json
import os
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from .._util.run import prepend
from ..spec.flags import arch_flags
from ..spec.plan import Cuda, Plan
from ..spec.project_files import force_build_variables, requires_variable
from .startup.options import STARTUP_VARIABLE, Options

_CUDA_ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT")


def plan_variables(
    plan: Plan, root: Path, environ: Mapping[str, str], *, compiling: bool, is_incremental: bool
) -> dict[str, str]:
    """Return the variables that carry a plan to a project's build.

    MAX_JOBS and TORCH_CUDA_ARCH_LIST are set only if the user chose their values. Otherwise a
    project's own default wins, if it has one.
    """
    python, cuda, jobs = plan.target.interpreter, plan.cuda, str(plan.jobs.value)
    # Tools such as ninja lie in venvs that need not be activated.
    scripts = [sysconfig.get_path("scripts"), str(python.executable.parent)]
    cmake_prefixes = [environ.get("CMAKE_PREFIX_PATH"), str(plan.torch.root / "share/cmake")]
    variables = {
        "PATH": os.pathsep.join([environ.get("PATH", os.defpath), *scripts]),
        "CMAKE_PREFIX_PATH": os.pathsep.join(filter(None, cmake_prefixes)),
        "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
        "PYTHONUNBUFFERED": "1",
    }
    # A wheel that setup.py downloads would not be of this source, nor of this plan.
    variables |= {
        n: value for n, value in force_build_variables(root).items() if not environ.get(n)
    }
    if plan.jobs_given or requires_variable(root, "MAX_JOBS"):
        variables["MAX_JOBS"] = jobs
    if cuda:
        if cuda.archs_given or requires_variable(root, "TORCH_CUDA_ARCH_LIST"):
            variables["TORCH_CUDA_ARCH_LIST"] = ";".join(map(str, cuda.archs))
        variables |= _cuda_variables(cuda, {**environ, **variables})
    # Many a setup.py imports the files beside it, which only the legacy backend provides for.
    neighbours = [root] if (root / "setup.py").is_file() else []
    options: Options = {
        "python_abi": python.abi,
        "sys_path": list(map(str, [*python.sys_path, *neighbours])),
        "torch_parent": str(plan.torch.root.parent),
        "is_rocm": plan.torch.hip is not None,
        "compiling": compiling,
        "view": str(cuda.view) if cuda else None,
        "why_no_cuda": plan.why_no_cuda,
        "arch_list": variables.get("TORCH_CUDA_ARCH_LIST"),
        "arch_flags": arch_flags(cuda) if cuda else [],
        "absent_gpus": _absent_gpus(cuda) if cuda else [],
        "claims_gpu": bool(cuda and (cuda.required or cuda.archs_given)),
        "jobs": plan.jobs.value,
        "is_incremental": is_incremental,
    }
    return {**variables, STARTUP_VARIABLE: json.dumps(options)}


def _cuda_variables(cuda: Cuda, environ: Mapping[str, str]) -> dict[str, str]:
    # CMake's default for a project that names none. Older CMakes refuse the suffix f.
    cmake_archs = (name.replace("f", "") for arch in cuda.archs for name in arch.cmake_names)
    return {
        **dict.fromkeys(_CUDA_ROOT_VARIABLES, str(cuda.view)),
        "CUDACXX": str(cuda.view / "bin/nvcc"),
        "PYTORCH_NVCC": environ.get("PYTORCH_NVCC") or str(cuda.view / "bin/nvcc"),
        "PATH": prepend(cuda.view / "bin", environ["PATH"]),
        "CMAKE_PREFIX_PATH": prepend(cuda.view, environ["CMAKE_PREFIX_PATH"]),
        "CUDAARCHS": environ.get("CUDAARCHS") or ";".join(cmake_archs),
        # The common way to tell a setup.py to use CUDA though it sees no GPU.
        "FORCE_CUDA": environ.get("FORCE_CUDA", "1"),
    }


def _absent_gpus(cuda: Cuda) -> list[tuple[int, int]]:
    """Return the GPUs to fake on a machine that has none.

    The first is the oldest from 8.0 on, because much code refuses anything older.
    """
    planned = {(arch.major, arch.minor) for arch in cuda.archs}
    return [] if cuda.gpus else sorted(planned, key=lambda gpu: (gpu < (8, 0), gpu))
