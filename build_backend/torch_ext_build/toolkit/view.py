"""The toolkit view: one folder of links in the classic layout, which is every build's CUDA_HOME.

It merges a toolkit with the target's nvidia wheels, so that no other code needs to know how NVIDIA,
conda, Debian and pip lay out their files.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._util.files import make_folder_once, write_script
from ..launcher.main import LAUNCHER_VARIABLE
from ..spec.facts import VIEWS_NVCC, Interpreter, Toolkit

_TOOLS = re.compile(
    r"ptxas|nvlink|fatbinary|cudafe\+\+|bin2c|crt|cuobjdump|nvdisasm|nvprune|cu\+\+filt|tileiras"
    r"|__nvcc_device_query|compute-sanitizer"
)
# Matches CUDA's files in a folder that it shares, such as /usr/include or a conda environment's.
_CUDA_FILE = re.compile(
    r"(lib)?(cu(da|blas|dnn|fft|file|fil|libos|pti|rand|solver|sparse|tensor|Complex)|nccl|npp|nv(?!me))"
    r".*|(cub|cccl|thrust|crt|stubs)|(cooperative_groups|sm_\d+_|device_|driver_|surface_|texture_).*"
    r"|(vector_(types|functions)|(builtin|library)_types|math_(constants|functions)|mma"
    r"|host_(config|defines)|channel_descriptor|common_functions|fatbinary_section)\.h(pp)?"
)
_SHARED_FOLDER_MARKERS = (
    "stdio.h",
    "zlib.h",
    "libc.so.6",
    "libz.so.1",
    "libgcc_s.so.1",
    "os-release",
)
# Since CUDA 13 the toolkit's wheels share nvidia/cu13. These have kept their own folders.
_SEPARATE_WHEELS = ("cudnn", "nccl", "nvshmem", "cusparselt")
_PROFILE = """TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""
_CCCL = 'SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)\n'


def make_view(toolkit: Toolkit, python: Interpreter | None, parent: Path) -> Path:
    """Return the view of a toolkit, and of `python`'s CUDA libraries if it is given.

    A view never changes: its name is a digest of its links.
    """
    links = _links(toolkit, list(_targets_prefixes(python, toolkit.major)) if python else [])
    profile = _PROFILE + (_CCCL if "include/cccl" in links else "")
    digest = hashlib.sha256(ascii([profile, sorted(links.items())]).encode()).hexdigest()[:12]
    view = parent / f"cuda-{toolkit.version}-{digest}"

    def fill(folder: Path) -> None:
        for name in ("include", "lib64/stubs"):
            (folder / name).mkdir(parents=True)
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        (folder / VIEWS_NVCC).with_name("nvcc.profile").write_text(profile, encoding="utf-8")
        launch = f'[ -z "${LAUNCHER_VARIABLE}" ] || exec "${LAUNCHER_VARIABLE}/launch" 1 nvcc "$@"'
        write_script(folder / "bin/nvcc", f'#!/bin/sh\n{launch}\nexec {view / VIEWS_NVCC} "$@"\n')

    return make_folder_once(view, fill)


def _targets_prefixes(python: Interpreter, major: int) -> Iterator[Path]:
    """Yield the folders with `include` and `lib` from which the target's torch takes CUDA."""
    for folder in python.sys_path:  # nvidia is a namespace package, so each may have a part
        for part in sorted(folder.glob("nvidia/*/")):
            is_newer_layout = re.fullmatch(r"cu\d+", part.name)
            fits = part.name == f"cu{major}" if is_newer_layout else major < 13
            if fits or part.name in _SEPARATE_WHEELS:
                yield part
    if ((conda := python.executable.parent.parent) / "conda-meta").is_dir():
        yield from (*sorted(conda.glob("targets/*")), conda)


def _links(toolkit: Toolkit, prefixes: list[Path]) -> dict[str, str]:
    """Return the view's symlinks: each one's target, by its path in the view."""
    links = {VIEWS_NVCC: toolkit.nvcc, "lib": Path("lib64")}

    def add(folder: str, paths: Iterable[Path]) -> None:
        for path in paths:
            links.setdefault(f"{folder}/{path.name}", path)

    tools = [path for folder in toolkit.tool_dirs for path in sorted(folder.iterdir())]
    for folder in ("bin", "libexec"):
        add(folder, (path for path in tools if _TOOLS.fullmatch(path.name)))
    add("nvvm/bin", (path for path in tools if path.name == "cicc"))
    # Headers must be nvcc's own, and libraries must be those that torch will have loaded.
    add("include", _entries([*toolkit.include_dirs, *(prefix / "include" for prefix in prefixes)]))
    libraries = _entries([*(prefix / "lib" for prefix in prefixes), *toolkit.library_dirs])
    archives = _entries(toolkit.library_dirs)
    add("lib64", (path for path in archives if path.suffix == ".a"))
    for path in libraries:
        if path.name == "stubs":
            add("lib64/stubs", _entries([path]))
        if not path.name.startswith(("lib", "cmake")):
            continue
        add("lib64", [path])
        # Wheels have libcudart.so.13, but not the libcudart.so that -lcudart looks for.
        links.setdefault(
            f"lib64/{path.name.partition('.so.')[0]}{'.so' * ('.so.' in path.name)}", path
        )
    add("nvvm/lib64", (path for path in libraries if path.name.startswith("libnvvm.so")))
    if nvvm := links.get("lib64/libnvvm.so"):
        links.setdefault("nvvm/lib64/libnvvm.so", nvvm)
    if toolkit.libdevice_dir:
        links["nvvm/libdevice"] = toolkit.libdevice_dir
    for name in ("extras", "version.json", "nvvm/include"):
        if (toolkit.root / name).exists():
            links[name] = toolkit.root / name
    target = "sbsa" if platform.machine() == "aarch64" else platform.machine()
    for name in ("include", "lib"):
        links[f"targets/{target}-linux/{name}"] = Path("../..", name)
    return {name: str(path) for name, path in links.items()}


def _entries(folders: Iterable[Path]) -> list[Path]:
    """Return CUDA's files in these folders."""
    entries = []
    for folder in filter(os.path.isdir, folders):
        is_shared = any((folder / name).exists() for name in _SHARED_FOLDER_MARKERS)
        names = (
            name
            for name in sorted(os.listdir(folder))
            if not name.startswith(("__init__", "__pyc"))
        )
        entries += [folder / n for n in names if not is_shared or _CUDA_FILE.fullmatch(n)]
    return [path for path in entries if path.exists()]
