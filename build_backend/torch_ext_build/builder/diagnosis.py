"""Turns a failed build's first error into one message, with the cure if it is known."""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .._util.errors import BuildError, MissingCudaError, pip_install
from .._util.files import read_text
from ..spec.known_errors import CUDA_FILE, cure_for
from ..spec.plan import Plan
from ..spec.planning import fetch_command
from ..spec.project_files import BuildFiles, empty_submodules, force_build_variables

_FROM_A_COMPILER = r"[^\s:]+(:\d+)+: |\S+\(\d+\): "
_NO_MODULE = re.compile(r"No module named '(\w+)")
_REPOSITORY = re.compile(r"(?m)^(?:Home-page|Project-URL):.*(https://git[\w.]+/[^/\s]+/[^/\s]+)")
_LONGEST_ERROR = 1000


def diagnose(
    error: str, step: str, root: Path, plan: Plan | None, folders: Sequence[Path]
) -> BuildError:
    """Return the exception for a failed build. `step` names the tool and the file, if known.

    It is a MissingCudaError if a toolkit would probably have helped, so that the caller can fetch
    one and retry. `folders` are checked for free space, besides the project's.
    """
    if re.search("No space left on device|Disk quota exceeded", error):
        free = ", ".join(f"{shutil.disk_usage(f).free >> 20} MiB in {f}" for f in (root, *folders))
        cure = "Free some space, or use another TMPDIR or output folder."
        return BuildError(f"the build failed: {error}\n  A disk is full (free: {free}). {cure}")
    is_off = plan is not None and plan.cuda is None and not (plan.torch.hip or plan.torch.is_broken)
    files, error = BuildFiles(root), error[: 10 * _LONGEST_ERROR].replace(f"{root}/", "")
    cure = cure_for(error, "build", **_fields(error, root, files, plan))
    remedies = list(filter(None, (_about_submodules(error, root, is_known=bool(cure)), cure)))
    # With no toolkit a setup.py can fail in any way, as with a NameError for nvcc's version.
    is_unexplained = not (remedies or re.match(_FROM_A_COMPILER, error))
    needs_cuda = is_off and (_is_about_cuda(error, root) or (is_unexplained and files.kernels))
    if plan and needs_cuda and str(plan.why_no_cuda) not in error:
        remedies.append(f"CUDA is off: {plan.why_no_cuda}.")
    cause = re.sub(r"^[\w.]*CudaIsOffError: ", "", error)
    cause = cause if len(cause) < _LONGEST_ERROR else f"{cause[:_LONGEST_ERROR]} ..."
    text = "\n  ".join(filter(None, (f"the build failed: {cause}", step, *remedies)))
    failure = MissingCudaError(text) if needs_cuda else BuildError(text)
    failure.missing_module = "".join(_NO_MODULE.findall(error)[:1])
    return failure


def _is_about_cuda(error: str, root: Path) -> bool:
    """Whether an error points to a missing toolkit."""
    if re.search(CUDA_FILE, error):
        return True
    # Ignore paths: an error in csrc/cuda/ops.cpp does not mean that a toolkit is missing.
    words = re.sub(r"\S*/(?!nvcc)\S*", "", error.replace(str(root), ""))
    return not re.match(_FROM_A_COMPILER, error) and bool(re.search("(?i)cuda|nvcc", words))


def _about_submodules(error: str, root: Path, *, is_known: bool) -> str:
    """Name the empty submodules that an error mentions, or all if it has no other cause."""
    empty = empty_submodules(root)
    blamed = [path for path in empty if path in error] or ([] if is_known else empty)
    subject = ("submodules {} are" if blamed[1:] else "submodule {} is").format(", ".join(blamed))
    return f"The git {subject} empty. Run: git submodule update --init --recursive" * bool(blamed)


def _fields(error: str, root: Path, files: BuildFiles, plan: Plan | None) -> dict[str, object]:
    """Return the fields for the table of known errors."""
    python = str(plan.target.interpreter.executable) if plan else "python"
    cuda = plan.cuda if plan else None
    twins = (
        f"{kernel.relative_to(root)} and {twin.name}"
        for kernel in files.kernels
        for twin in map(kernel.with_suffix, (".cpp", ".cc", ".c"))
        if f"{kernel.stem}.o" in error and twin.exists()
    )
    return {
        "python": python,
        "pip": pip_install(python=python),
        "own_pip": pip_install(),
        "patch": "The package setting `patches` keeps such an edit.",
        "force_build": "".join(f"{n}={value}" for n, value in force_build_variables(root).items()),
        "repository": _repository_of(root),
        "is_checked_out": not empty_submodules(root),
        "kernels": files.kernels,
        "twins": next(twins, ""),
        "broken_torch": plan and plan.torch.is_broken and plan.torch.root,
        "lost_header": plan and _lost_header(error, plan),
        "arm": platform.machine() == "aarch64",
        "cxx20": plan and plan.torch.cxx_standard >= 20,
        "stable_abi": plan and plan.stable_abi and plan.stable_abi.source,
        "cuda": cuda and cuda.toolkit.version,
        "cuda13": cuda and cuda.toolkit.major >= 13,
        "toolkit": cuda and cuda.toolkit.root,
        "fetch": plan and fetch_command(plan.target),
    }


def _repository_of(root: Path) -> str:
    """Return how to name the repository of an unpacked sdist, or "" for any other folder."""
    if (root / ".git").exists() or not (metadata := read_text(root / "PKG-INFO")):
        return ""
    return f"git+{found[1] if (found := _REPOSITORY.search(metadata)) else 'URL'}@TAG"


def _lost_header(error: str, plan: Plan) -> str:
    """Return the header of torch's that an error misses, if this torch really has none."""
    found = re.search(r"error: .?((?:ATen|c10|torch|caffe2)/[\w/]+\.c?u?h)", error)
    is_lost = found and not any((folder / found[1]).exists() for folder in plan.torch.include_dirs)
    return found[1] if found and is_lost else ""
