"""Whether a binary, and its wheel, are for the target's machine, Python and GPUs."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator, Sequence

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion

from ...elf.contents import module_name
from ...elf.reader import SharedObject, own_machine
from ...spec.archs import Arch, format_archs, unsupported_gpus
from ...spec.facts import Interpreter
from .findings import Finding

_GRACE_PAGE = 64 << 10


def machine_findings(binary: SharedObject) -> Iterator[Finding]:
    if binary.machine != (ours := own_machine()):
        message = f"it is for {binary.machine}, and this is {ours}. Build it on {ours}."
        yield Finding("machine", message)


def page_findings(binary: SharedObject) -> Iterator[Finding]:
    """Yield a finding for an Arm binary that Grace cannot load, whatever the pages here."""
    if binary.machine == "aarch64" and binary.largest_page < _GRACE_PAGE:
        message = (
            f"it is linked for pages of {binary.largest_page >> 10} KiB, and Grace has 64 KiB. "
            "Link it with -Wl,-z,max-page-size=65536."
        )
        yield Finding("machine", message, fatal=binary.largest_page < mmap.PAGESIZE)


def suffix_findings(name: str, binary: SharedObject, python: Interpreter) -> Iterator[Finding]:
    """Yield a finding for a module whose file suffix is for another Python.

    A library that is loaded by its path may have any name.
    """
    found = re.search(r"([^/.]+)\.(cpython-[^./]+)\.so$", name)
    if found and found[2] != python.abi and f"PyInit_{found[1]}" in binary.defined:
        message = f"it is a module for {found[2]}, and the target is {python.abi}."
        yield Finding("python", f"{message} Rebuild it with the target's Python.")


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
