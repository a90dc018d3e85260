"""Proves from a wheel's binaries that it loads on the platform asked for, and only then tags it."""

from __future__ import annotations

import functools
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ..._util.errors import BuildError
from ..._util.files import scratch_folder
from ..._util.log import warn
from ...elf.reader import ElfError, SharedObject
from ...spec.manylinux import SYSTEM_LIBRARY, has_version, is_promised_by, own_tag
from ...toolkit.sysroot import LIBRARY_FOLDERS
from ...wheel.archive import UnpackedWheel
from ..workspace import Workspace

_OF_DRIVER = ("libcuda.so.1", "libnvidia-ml.so.1")
_RUNTIME = re.compile(r"lib(c|m|stdc\+\+)\.so\.6")


def is_portable(wheel: Path) -> bool:
    return any(is_promised_by(tag.platform) for tag in parse_wheel_filename(wheel.name)[3])


def for_platform(workspace: Workspace, wheel: Path) -> Path:
    """Return our own copy of a wheel, tagged for --platform. Raises if it needs more than that."""
    if not workspace.sysroot:
        return wheel
    with scratch_folder(workspace.scratch) as scratch:
        unpacked = UnpackedWheel(wheel, scratch)
        binaries = dict(_binaries((name, scratch / name) for name in unpacked.names))
        names = {Path(name).name for name in binaries}
        problems = [
            f"{name} {problem}"
            for name, binary in binaries.items()
            for problem in _problems(workspace, binary, names)
        ]
        text = "\n  ".join([f"{wheel.name} would not load on {own_tag()}:", *problems])
        if problems and workspace.request.settings.audit.value != "warn":
            raise BuildError(
                f"{text}\n  Turn off the part that needs it, or build in the cluster's own image "
                "without --platform. -C torch.audit=warn keeps the wheel, without the tag."
            )
        if problems:
            warn(text)
        if wheel.name.endswith("-any.whl"):
            return wheel
        tag = f"linux_{platform.machine()}" if problems else own_tag()
        return unpacked.pack_for(tag, wheel)


def _binaries(files: Iterable[tuple[str, Path]]) -> Iterator[tuple[str, SharedObject]]:
    for name, path in files:
        try:
            yield name, SharedObject(path)
        except ElfError:
            continue


def _problems(workspace: Workspace, binary: SharedObject, beside: set[str]) -> Iterator[str]:
    versions = binary.needed_versions.values()
    of_system = {each.name for each in versions if SYSTEM_LIBRARY.fullmatch(each.library)}
    if too_new := sorted(name for name in of_system if not has_version(name)):
        yield f"needs {', '.join(too_new)}."
    for library in binary.needed:
        is_given = SYSTEM_LIBRARY.fullmatch(library) or library in _OF_DRIVER
        if not (is_given or _is_shipped(workspace, binary, library, beside)):
            yield f"needs {library}, which is of this machine."
    # A function that the old libraries lack is linked with no version, and then loads only here.
    assert workspace.sysroot is not None
    loose = {symbol for symbol in binary.required if not binary.version_of(symbol)}
    ours = (path for path in workspace.imported_torch.libraries if _RUNTIME.match(path.name))
    new = loose & _defined_in(*ours) - _defined_in(*workspace.sysroot.runtime)
    if new and (new := new - _defined_in(*(workspace.torch.lib_dir / n for n in binary.needed))):
        yield f"needs {', '.join(sorted(new)[:3])}, from a newer C or C++ library."


def _is_shipped(workspace: Workspace, binary: SharedObject, library: str, beside: set[str]) -> bool:
    """Whether a binary gets a library from torch, or from its own wheel or another."""
    listed = (workspace.installed[name].file_names for name in workspace.image_packages)
    if any(name.endswith(f"/{library}") for names in listed for name in names):
        return True
    near = (entry.replace("${ORIGIN}", "$ORIGIN") for entry in binary.runpath if "ORIGIN" in entry)
    folders = [
        str(workspace.torch.lib_dir),
        *(e.replace("$ORIGIN", str(binary.path.parent)) for e in near),
    ]
    if any(Path(folder, library).exists() for folder in folders):
        return True
    # Python code may load it first. The trial load has shown that, unless this system has it too.
    system = [
        *LIBRARY_FOLDERS,
        *filter(None, workspace.environ.get("LD_LIBRARY_PATH", "").split(":")),
    ]
    is_here = any(Path(folder, library).exists() for folder in system)
    return not is_here and (library in beside or any(workspace.stage.rglob(library)))


@functools.cache
def _defined_in(*libraries: Path) -> frozenset[str]:
    found = _binaries((path.name, path) for path in libraries)
    return frozenset(symbol for _, binary in found for symbol in binary.defined)
