"""Turns a failed build's first error into one message, with the remedy if it is known."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._util.errors import BuildError, MissingCudaError, pip_install
from ..spec.plan import Plan
from ..spec.project_files import BuildFiles, empty_submodules, force_build_variables

_IS_ABSENT = r"\W+(No such file|file not found)"
_CUDA_HEADER = (
    r"\b(cuda\w*|cu(blas|dnn|sparse|rand|solver|fft)\w*|nccl|nvrtc|nvml|nvToolsExt|driver_types"
    r"|vector_types|(crt|nv|nvtx3|cub|thrust|cuda)/[\w/]+)(\.c?u?h\w*)?" + _IS_ABSENT
)
_CUDA_LIBRARY = r"cannot find -l(cud|cubl|cusp|cura|cuso|cuff|nccl|nv)"
_FROM_A_COMPILER = r"[^\s:]+(:\d+)+: |\S+\(\d+\): "
_NO_MODULE = re.compile(r"No module named '(\w+)")
_LONGEST_ERROR = 1000


def diagnose(error: str, root: Path, plan: Plan | None, folders: Sequence[Path]) -> BuildError:
    """Return the exception for a failed build whose first error is `error`.

    It is a MissingCudaError if a toolkit would probably have helped, so that the caller can fetch
    one and retry. `folders` are checked for free space, besides the project's.
    """
    if re.search("No space left on device|Disk quota exceeded", error):
        free = ", ".join(f"{shutil.disk_usage(f).free >> 20} MiB in {f}" for f in (root, *folders))
        cure = "Free some space, or use another TMPDIR or output folder."
        return BuildError(f"the build failed: {error}\n  A disk is full (free: {free}). {cure}")
    is_off = plan is not None and plan.cuda is None and not (plan.torch.hip or plan.torch.is_broken)
    remedies = list(_remedies(error, root, plan))
    # With no toolkit a setup.py can fail in any way, as with a NameError for nvcc's version.
    is_unexplained = not (remedies or re.match(_FROM_A_COMPILER, error))
    needs_cuda = is_off and (
        _is_about_cuda(error, root) or (is_unexplained and BuildFiles(root).kernels)
    )
    if plan and needs_cuda and str(plan.why_no_cuda) not in error:
        remedies.append(f"CUDA is off: {plan.why_no_cuda}.")
    cause = re.sub(r"^[\w.]*CudaIsOffError: ", "", error)
    cause = cause if len(cause) < _LONGEST_ERROR else f"{cause[:_LONGEST_ERROR]} ..."
    text = "\n  ".join([f"the build failed: {cause}", *remedies])
    failure = MissingCudaError(text) if needs_cuda else BuildError(text)
    failure.missing_module = "".join(_NO_MODULE.findall(error)[:1])
    return failure


def _is_about_cuda(error: str, root: Path) -> bool:
    """Whether an error points to a missing toolkit."""
    if re.search(f"{_CUDA_HEADER}|{_CUDA_LIBRARY}", error):
        return True
    # Ignore paths: an error in csrc/cuda/ops.cpp does not mean that a toolkit is missing.
    words = re.sub(r"\S*/(?!nvcc)\S*", "", error.replace(str(root), ""))
    return not re.match(_FROM_A_COMPILER, error) and bool(re.search("(?i)cuda|nvcc", words))


def _remedies(error: str, root: Path, plan: Plan | None) -> Iterator[str]:
    """Yield the known remedies for an error."""
    python = str(plan.target.interpreter.executable) if plan else "python"
    if plan and plan.torch.is_broken and re.search(r"import torch|from torch", error):
        yield f"{plan.torch.root} cannot be imported. Reinstall it with its dependencies."
        return
    if empty := empty_submodules(root):
        yield f"The git submodule {empty[0]} is empty. Run: git submodule update --init --recursive"
    if module := _NO_MODULE.search(error):
        if module[1] == "pkg_resources":
            yield (
                'setuptools 82 dropped pkg_resources. Add "setuptools<82" to [build-system] '
                f"requires, or run: {pip_install('setuptools<82', python=python)}"
            )
        else:
            yield f"Install the package that provides {module[1]} for {python}, and build again."
    if re.search(rf"Python\.h{_IS_ABSENT}", error):
        yield "Python's headers are missing. Run: apt install python3-dev  (dnf: python3-devel)"
    elif plan and plan.cuda and re.search(f"{_CUDA_HEADER}|{_CUDA_LIBRARY}", error):
        yield (
            f"Neither the toolkit in {plan.cuda.toolkit.root} nor torch's nvidia wheels have it. "
            f"Install NVIDIA's wheel of it for {python}, or set CUDA_HOME to a full toolkit."
        )
    elif (
        re.search(f"{_IS_ABSENT}|cannot find -l", error)
        and re.search("error:|cannot find", error)
        and not empty
    ):
        yield "Install its development package, or name its folder in CPATH or LIBRARY_PATH."
    if plan and plan.stable_abi and "TORCH_TARGET_VERSION" in error:
        yield (
            f"With {plan.stable_abi.source}, sources may include only torch/csrc/stable and "
            "torch/headeronly. Port them to those, or drop the setting."
        )
    if tool := re.search("(CMake|Ninja)NotFoundError", error):
        yield f"Run: {pip_install('--upgrade', tool[1].lower())}"
    if "CMakeConfigError" in error:
        yield "Correct it in [tool.scikit-build]."
    if re.search("Killed|signal 9", error):
        yield "The compiler was killed, most often for memory. Run fewer at once: -C torch.jobs=1"
    if re.search("urlopen error|URLError|HTTPError|ConnectionError", error):
        cures = (f"Set {n}={v} to compile instead" for n, v in force_build_variables(root).items())
        yield f"The project tries to download something. {next(cures, 'Check the network')}."
    if "Found no NVIDIA driver" in error and plan and plan.cuda:
        yield "The project uses a GPU while it builds. Build on a machine that has one."
