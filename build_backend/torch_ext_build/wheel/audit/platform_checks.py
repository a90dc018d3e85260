"""Whether a binary, and its wheel, are for the target's machine, Python and GPUs."""

from __future__ import annotations

import contextlib
import mmap
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion

from ...elf.contents import module_name
from ...elf.reader import ElfError, SharedObject, own_machine
from ...elf.symbols import TORCH_LIBRARY
from ...spec.archs import Arch, format_archs, unsupported_gpus
from ...spec.facts import Interpreter
from .findings import Finding

_GRACE_PAGE = 64 << 10
_MACHINE = re.compile(r"x86[-_]64|x64|amd64|aarch64|arm64|sbsa|p(ower)?pc64(le)?|riscv64|s390x")


def machine_findings(files: Mapping[str, Path]) -> dict[str, Finding]:
    """Return a finding for each binary that is for another CPU, or that Grace cannot load.

    A package may carry files for several CPUs, which it must then tell apart by their paths.
    """
    found, native, needed = {}, set(), {}
    for name, path in files.items():
        with contextlib.suppress(ElfError):  # which the audit reports
            if (binary := SharedObject(path)).machine == own_machine():
                native.add(_MACHINE.sub("", name))
                if binary.machine == "aarch64" and binary.largest_page < _GRACE_PAGE:
                    found[name] = _page_finding(binary.largest_page)
                continue
            is_module = any(symbol.startswith("PyInit_") for symbol in binary.defined)
            needed[name] = is_module or any(map(TORCH_LIBRARY.fullmatch, binary.needed))
            message = f"it is for {binary.machine}, and this is {own_machine()}."
            cure = f"Build it on {own_machine()}, after removing what another machine has left."
            found[name] = Finding("machine", f"{message} {cure}")
    for name, is_needed in needed.items():
        if _MACHINE.search(name) and (_MACHINE.sub("", name) in native or not is_needed):
            found[name] = replace(found[name], fatal=False)
    return found


def _page_finding(page: int) -> Finding:
    message = f"it is linked for pages of {page >> 10} KiB, and Grace has 64 KiB."
    cure = "Link it with -Wl,-z,max-page-size=65536."
    return Finding("machine", f"{message} {cure}", fatal=page < mmap.PAGESIZE)


def suffix_findings(name: str, binary: SharedObject, python: Interpreter) -> Iterator[Finding]:
    """Yield a finding for a module whose file suffix is for another Python.

    A library that is loaded by its path may have any name.
    """
    found = re.search(r"([^/.]+)\.(cpython-[^./]+)\.so$", name)
    if found and found[2] != python.abi and f"PyInit_{found[1]}" in binary.defined:
        message = f"it is a module for {found[2]}, and the target is {python.abi}."
        yield Finding("python", f"{message} Rebuild it with the target's Python.")


def other_python_findings(
    files: Mapping[str, Path], names: Collection[str], python: Interpreter
) -> dict[str, Finding]:
    """Return a finding for each module for another Python, unless `names` has one for this one."""
    found = {}
    for name, path in files.items():
        stem, suffixes = name.partition(".cpython-")[0], (f".{python.abi}.so", ".abi3.so", ".so")
        if not any(stem + suffix in names for suffix in suffixes):
            with contextlib.suppress(ElfError):
                for finding in suffix_findings(name, SharedObject(path), python):
                    found[name] = finding
    return found


def init_findings(name: str, binary: SharedObject) -> Iterator[Finding]:
    """Yield a finding for a module whose PyInit_ function does not match its file name."""
    inits = sorted(symbol for symbol in binary.defined if symbol.startswith("PyInit_"))
    own = f"PyInit_{module_name(name).rpartition('.')[2]}"
    if inits and own not in inits and re.search(r"\.(cpython-[^./]+|abi3)\.so$", name):
        message = (
            f"it has no {own}. The name in PYBIND11_MODULE or PyInit_ must be the module's own."
        )
        yield Finding("symbol", message, tuple(inits))


def tag_findings(wheel_name: str, python: Interpreter) -> Iterator[Finding]:
    """Yield why an installer would refuse a wheel of this name, if it would."""
    version = re.match(r"cpython-(\d)(\d+)(\w*)", python.abi)
    try:
        own = parse_wheel_filename(wheel_name)[3]
    except (InvalidWheelFilename, InvalidVersion):
        return
    if not version:
        return
    release, abi = (int(version[1]), int(version[2])), "cp" + "".join(version.groups())
    accepted = {
        *tags.cpython_tags(release, [abi]),
        *tags.compatible_tags(release, abi.rstrip("dt")),
    }
    tag = "-".join(wheel_name[:-4].split("-")[-3:])
    if not {each.platform for each in own} & {each.platform for each in accepted}:
        newest = next(name for name in tags.platform_tags() if not name.startswith("linux_"))
        message = f"its wheel is tagged {tag}, and this system is {newest}."
        yield Finding("machine", f"{message} Get the wheel for this system.")
    elif not own & accepted:
        message = f"its wheel is tagged {tag}, and the target is {abi}."
        yield Finding("python", f"{message} Get the wheel for this Python.")


def gpu_findings(built: Sequence[Arch], wanted: Sequence[Arch]) -> Iterator[Finding]:
    if lacking := unsupported_gpus(built, wanted):
        message = f"it has no code for GPU {format_archs(lacking)}."
        cure = f"Rebuild it with -C torch.archs='{format_archs(wanted)}'."
        yield Finding("gpu", f"{message} {cure}", fatal=False)
