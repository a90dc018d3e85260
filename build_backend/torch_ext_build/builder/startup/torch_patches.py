"""Patches torch's build helpers to follow the plan. Compiler flags are left to the launcher."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from ...launcher import journal
from .options import Options
from .setuptools_patches import through_launcher

_ARCH_OPTIONS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")


class CudaIsOffError(OSError):
    """CUDA is needed and is off. It is an OSError like torch's own, which some projects catch."""


def follow_plan(helpers: Any, options: Options) -> None:
    """Patch torch.utils.cpp_extension."""
    workers, compiler = helpers._get_num_workers, helpers.get_cxx_compiler
    helpers._get_num_workers = lambda *args, **named: workers(*args, **named) or options["jobs"]
    helpers.get_cxx_compiler = lambda: through_launcher(compiler())
    if write := getattr(helpers, "_write_ninja_file_and_compile_objects", None):
        helpers._write_ninja_file_and_compile_objects = _longest_first(write)
    for name in ("include_paths", "library_paths"):
        if hasattr(helpers, name):
            setattr(helpers, name, _taking_cuda(getattr(helpers, name)))
    if options["is_rocm"]:
        return
    helpers.CUDA_HOME = options["view"]
    if options["view"]:
        # The plan has compared the versions, and has tested a host compiler.
        helpers._check_cuda_version = lambda *_: None
        helpers._get_cuda_arch_flags = _patched_arch_flags(helpers._get_cuda_arch_flags, options)
    else:
        _refuse_cuda(helpers, options)


def _taking_cuda(paths: Any) -> Any:
    """Let include_paths and library_paths take the `cuda` flag that became `device_type`.

    torch takes a positional True without complaint, and leaves CUDA's folders out.
    """
    if "device_type" not in paths.__code__.co_varnames:
        return paths

    def with_flag(*args: Any, **named: Any) -> Any:
        if "cuda" in named:
            args = (bool(named.pop("cuda")), *args)
        if args and isinstance(args[0], bool):
            text = f"gave {paths.__name__}() a device type in place of its old `cuda` flag"
            journal.record("correction", text)
            args = ("cuda" if args[0] else "cpu", *args[1:])
        return paths(*args, **named)

    return with_flag


def _longest_first(write: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's ninja writer to list the slowest sources first, as ninja starts them in order.

    The link keeps its own order.
    """

    def write_in_order(sources: list[str], objects: list[str], *args: Any, **named: Any) -> None:
        from ...launcher.costs import Costs, name_of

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


def _patched_arch_flags(original: Callable[[], list[str]], options: Options) -> Callable[..., Any]:
    """Return a `_get_cuda_arch_flags` that leaves the architectures to the launcher.

    torch's own is still used for a TORCH_CUDA_ARCH_LIST that the project has set. Otherwise it
    would fail with no GPU and no list, and refuse suffixes that are newer than it is.
    """

    def arch_flags(cflags: list[str] | None = None) -> list[str]:
        has_flags = any(flag.startswith(_ARCH_OPTIONS) for flag in cflags or ())
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
        set_by_project = listed and listed not in (options["arch_list"], "native")
        if has_flags or set_by_project:
            return [] if has_flags else original()
        # Another nvcc may not lead to the launcher.
        uses_view = os.environ.get("PYTORCH_NVCC") == f"{options['view']}/bin/nvcc"
        return [] if uses_view else options["arch_flags"]

    return arch_flags


def _refuse_cuda(helpers: Any, options: Options) -> None:
    """Make torch's CUDA helpers raise an error that says why CUDA is off."""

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


def fake_planned_gpus(torch: Any, options: Options) -> None:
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
        setattr(torch.cuda, name, _fake_for_project(name, getattr(torch.cuda, name, None), answer))


def _fake_for_project(
    name: str, original: Any, answer: Callable[..., object]
) -> Callable[..., Any]:
    """Return a function that gives `answer` to the project, and `original` to torch itself."""

    def fake(*args: Any, **named: Any) -> object:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
            return original(*args, **named)  # torch would go on to use the GPU
        result = answer(*args, **named)
        if name in ("get_device_capability", "get_device_properties"):
            journal.record("guessed-gpu", name)
        asked = f"the project calls torch.cuda.{name}(), and there is no GPU"
        journal.record("notice", f"{asked}: answered {result}, from the planned architectures")
        return result

    return fake
