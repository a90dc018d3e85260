"""Makes torch's build helpers give the plan's answers. The launcher, not this, sets the flags."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from .. import journal
from .options import Options

_ARCH_OPTIONS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")


class CudaIsOffError(OSError):
    """An OSError, as torch's is: some projects catch it and go on without CUDA."""


def follow_plan(helpers: Any, options: Options) -> None:
    """Patch torch.utils.cpp_extension."""
    workers, jobs = helpers._get_num_workers, options["guesses"].get("MAX_JOBS")
    if jobs:
        helpers._get_num_workers = lambda *args, **named: workers(*args, **named) or int(jobs)
    if write := getattr(helpers, "_write_ninja_file_and_compile_objects", None):
        helpers._write_ninja_file_and_compile_objects = _longest_first(write)
    if options["is_rocm"]:
        return
    helpers.CUDA_HOME = options["view"]
    if options["view"]:
        # The plan has compared the versions, and has proved a host compiler.
        helpers._check_cuda_version = lambda *_: None
        helpers._get_cuda_arch_flags = _projects_archs(helpers._get_cuda_arch_flags, options)
    else:
        _refuse_cuda(helpers, options)


def _longest_first(write: Callable[..., None]) -> Callable[..., None]:
    """Order the compiles, which ninja starts as they are listed. The link keeps its own order."""

    def write_in_order(sources: list[str], objects: list[str], *args: Any, **named: Any) -> None:
        from ..launcher.costs import Costs, name_of

        # A device link takes the objects in this order, and torch adds its output to this list.
        if any(flags for name, flags in named.items() if "dlink" in name):
            write(sources, objects, *args, **named)
            return
        costs = Costs()

        def length(source: str) -> tuple[int, int]:
            kind = "cuda" if str(source).endswith(".cu") else "torch"
            size = os.path.getsize(source) if os.path.isfile(source) else 0
            return costs.expected(name_of(source), kind)[1], size

        order = sorted(range(len(sources)), key=lambda index: length(sources[index]), reverse=True)
        write([sources[i] for i in order], [objects[i] for i in order], *args, **named)

    return write_in_order


def _projects_archs(original: Callable[[], list[str]], options: Options) -> Callable[..., Any]:
    """Give torch's flags for a list that the project has set, and leave the rest to the launcher.

    torch itself fails with no GPU and no list, and refuses suffixes that are newer than it is.
    """

    def arch_flags(cflags: list[str] | None = None) -> list[str]:
        has_flags = any(flag.startswith(_ARCH_OPTIONS) for flag in cflags or ())
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
        is_projects = listed and listed not in (options["arch_list"], "native")
        if has_flags or is_projects:
            return [] if has_flags else original()
        # Another nvcc may not lead to the launcher.
        is_views = os.environ.get("PYTORCH_NVCC") == f"{options['view']}/bin/nvcc"
        return [] if is_views else options["arch_flags"]

    return arch_flags


def _refuse_cuda(helpers: Any, options: Options) -> None:
    def refuse(what: str) -> NoReturn:
        raise CudaIsOffError(f"{what} needs CUDA, but {options['why_no_cuda']}.")

    def cuda_extension(name: str, *args: Any, **named: Any) -> Any:
        if options["compiling"]:
            refuse(name)
        # For an sdist or metadata it is enough to describe the extension.
        named.pop("dlink", None)
        named.pop("dlink_libraries", None)
        return helpers.CppExtension(name, *args, **named)

    helpers.CUDAExtension = cuda_extension
    helpers._check_cuda_version = lambda *_: refuse("a .cu file")


def answer_for_gpu(torch: Any, options: Options) -> None:
    """Patch torch.cuda, so that a setup.py on a machine with no GPU sees the planned ones."""
    gpus = [tuple(gpu) for gpu in options["absent_gpus"]]

    def capability(device: object = None) -> tuple[int, ...]:
        index = device if isinstance(device, int) else str(device).partition(":")[2] or 0
        return gpus[int(index) % len(gpus)]

    def properties(device: object = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=f"planned GPU {major}.{minor}")

    answers: dict[str, Callable[..., object]] = {
        "get_device_capability": capability,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "current_device": lambda: 0,
    }
    if options["claims_gpu"]:
        answers |= {"is_available": lambda: True, "device_count": lambda: len(gpus)}
    for name, answer in answers.items() if gpus else ():
        setattr(torch.cuda, name, _for_the_project(name, getattr(torch.cuda, name, None), answer))


def _for_the_project(name: str, original: Any, answer: Callable[..., object]) -> Callable[..., Any]:
    def ask(*args: Any, **named: Any) -> object:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
            return original(*args, **named)  # torch would go on to use the GPU
        result = answer(*args, **named)
        asked = f"the project calls torch.cuda.{name}(), and there is no GPU"
        journal.record("notice", f"{asked}: answered {result}, from the planned architectures")
        return result

    return ask
