"""The toolkit view: one folder of links in the classic layout, which is every build's CUDA_HOME.

It merges a toolkit with the target's nvidia wheels, so that no other code needs to know how NVIDIA,
conda, Debian and pip lay out their files.
"""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._util.files import digest_of, restore_files
from ..launcher import LAUNCHER_VARIABLE
from ..spec.facts import VIEWS_NVCC, Facts, Interpreter, Toolkit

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
# The libraries whose headers and binaries must be of one copy. The runtime's headers are nvcc's.
_LIBRARY = re.compile(
    r"(?:lib)?(cudnn|nccl|nvshmem|cusparselt|cublas|cufft|cufile|curand|cusolver|cusparse|nvrtc)",
    re.I,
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
_EMPTY_NVTX_LIBRARY = {"lib64/libnvToolsExt.a": b"!<arch>\n"}
_Place = tuple[list[Path], list[Path]]  # the headers and the libraries of one installation


def make_view(toolkit: Toolkit, facts: Facts | None, parts: Sequence[Path], parent: Path) -> Path:
    """Return the view of a toolkit, and with `facts` of the target's libraries and the `parts`.

    A view never changes: its name is a digest of its links.
    """
    prefixes = list(_targets_prefixes(facts.target.interpreter, toolkit.major)) if facts else []
    links = _links(toolkit, prefixes, facts.torch.libraries if facts else ())
    for path in _entries(part / "include" for part in (parts if facts else ())):
        links.setdefault(f"include/{path.name}", str(path))
    for path in sorted(facts.torch.lib_dir.glob("lib*.so.*")) if facts else ():
        if _library_of(path):  # as in torch for Arm, up to 2.8
            links.setdefault(f"lib64/{path.name.partition('.so.')[0]}.so", str(path))
            links.setdefault(f"lib64/{path.name}", str(path))
    profile = _PROFILE + (_CCCL if "include/cccl" in links else "")
    view = parent / f"cuda-{toolkit.version}-{digest_of(profile, sorted(links.items()))[:12]}"
    launch = f'[ -z "${LAUNCHER_VARIABLE}" ] || exec "${LAUNCHER_VARIABLE}/launch" 1 nvcc "$@"'
    script = f'#!/bin/sh\n{launch}\nexec {view / VIEWS_NVCC} "$@"\n'
    for name in ("include", "lib64/stubs"):
        (view / name).mkdir(parents=True, exist_ok=True)
    own = {f"{VIEWS_NVCC}.profile": profile.encode(), "bin/nvcc": script.encode()}
    restore_files(view, {**_old_nvtx_names(links), **links, **own})
    return view


def _old_nvtx_names(links: Mapping[str, str]) -> dict[str, bytes]:
    """Return the files of NVTX 2, which CUDA 12.9 dropped. NVTX 3 has its calls, inline."""
    if "include/nvtx3" not in links:
        return {}
    names = (path.name for path in Path(links["include/nvtx3"]).glob("nvToolsExt*.h"))
    files = {f"include/{name}": f'#include "nvtx3/{name}"\n'.encode() for name in names}
    return files | ({} if "lib64/libnvToolsExt.so" in links else _EMPTY_NVTX_LIBRARY)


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


def _links(toolkit: Toolkit, prefixes: list[Path], loaded: Sequence[Path]) -> dict[str, str]:
    """Return the view's symlinks: each one's target, by its path in the view."""
    links = {VIEWS_NVCC: toolkit.nvcc, "lib": Path("lib64")}

    def add(folder: str, paths: Iterable[Path]) -> None:
        for path in paths:
            links.setdefault(f"{folder}/{path.name}", path)

    tools = [path for folder in toolkit.tool_dirs for path in sorted(folder.iterdir())]
    for folder in ("bin", "libexec"):
        add(folder, (path for path in tools if _TOOLS.fullmatch(path.name)))
    add("nvvm/bin", (path for path in tools if path.name == "cicc"))
    own = _entries(toolkit.include_dirs), _entries(toolkit.library_dirs)
    theirs = [(_entries([prefix / "include"]), _entries([prefix / "lib"])) for prefix in prefixes]
    *theirs, own = _one_copy_of_each([*theirs, own], loaded)
    # The runtime's headers must be nvcc's own, and libraries those that torch will have loaded.
    add("include", [*own[0], *(path for headers, _ in theirs for path in headers)])
    libraries = [*(path for _, paths in theirs for path in paths), *own[1]]
    add("lib64", (path for path in own[1] if path.suffix == ".a"))
    for path in libraries:
        if path.name == "stubs":
            add("lib64/stubs", _entries([path]))
        if not path.name.startswith(("lib", "cmake", "nvshmem_")):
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


def _one_copy_of_each(places: list[_Place], loaded: Sequence[Path]) -> list[_Place]:
    """Return the places with only those files of each library that fit the copy that is loaded.

    That is the one that torch has mapped, or else the first. If it has no headers, those of another
    copy of its major version serve.
    """
    versioned = [path for _, libraries in places for path in libraries if ".so." in path.name]
    known = {path.resolve(): path for path in versioned}
    chosen: dict[str, Path] = {}
    for path in [*(known.get(each, each) for each in loaded), *versioned]:
        if (name := _library_of(path)) and name not in chosen:
            chosen[name] = path
    for name, path in chosen.items():
        if path not in versioned:  # as through LD_LIBRARY_PATH, or the system's
            prefix = Path("/usr") if path.is_relative_to("/usr/lib") else path.parents[1]
            found = [_entries([folder]) for folder in (prefix / "include", path.parent)]
            places = [(_only(name, found[0]), _only(name, found[1])), *places]
        major = re.sub(r"(\.so\.\d+).*", r"\1", path.name)
        fitting = [p for p in places if any(each.name.startswith(major) for each in p[1])]
        fitting += [p for p in places if not _only(name, p[1])]
        fitting.sort(key=lambda place: path not in place[1])
        headers = next(filter(None, (_only(name, place[0]) for place in fitting)), [])
        kept = {*headers, *fitting[0][1], *(a for p in fitting for a in p[1] if a.suffix == ".a")}
        dropped = {each for place in places for each in _only(name, [*place[0], *place[1]])} - kept
        places = [
            ([each for each in one if each not in dropped], [e for e in other if e not in dropped])
            for one, other in places
        ]
    return places


def _library_of(path: Path) -> str:
    found = _LIBRARY.match(path.name)
    return found[1].lower() if found else ""


def _only(library: str, paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if _library_of(path) == library]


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
