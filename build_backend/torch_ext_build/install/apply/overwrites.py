"""Refuses a wheel that would overwrite or hide a file of another distribution."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..._util.errors import BuildError
from ...wheel.archive import reading_wheel
from ..sources.installed import Installed

_LIBRARY = re.compile(r"[^/]+\.data/(?:pure|plat)lib/")
_MODULE = re.compile(r"(.+?)(?:/__init__)?(?:\.py|\.(?:cpython-[^./]+|abi3)\.so)")
# Many wheels have these by mistake, and nothing imports them.
_STRAY = re.compile(
    r"(tests?|docs?|examples?|benchmarks?)(/|$)|([A-Z][A-Z_-]+(\.(md|rst|txt))?|\.[^/]+)$"
)
_NAMESPACE, _EDITABLE = "only declares a namespace package", "an editable's package"
_SHORT = 2000  # bytes, of a file that may only declare a namespace
_NOT_INSTALLED = re.compile(r"[^/]+\.(dist-info|data)/|.*(/|\.pyc)$")


@dataclass(frozen=True)
class _File:
    owner: str
    name: str  # under site-packages
    content: int | str | Path  # its CRC-32, _NAMESPACE or _EDITABLE, or where it is

    @property
    def place(self) -> str:
        """Its name, or for a module the name that `x.py`, `x/__init__.py` and `x.abi3.so` share."""
        return found[1] if (found := _MODULE.fullmatch(self.name)) else self.name

    def harms(self, other: _File) -> bool:
        theirs = other.content
        if isinstance(theirs, Path):
            if not theirs.is_file():
                return False
            theirs = _mark(other.name, theirs.read_bytes())
        if {self.content, theirs} <= {_NAMESPACE, _EDITABLE}:
            return False
        return (self.name, self.content) != (other.name, theirs)


def _mark(name: str, data: bytes) -> int | str:
    is_namespace = name.endswith("/__init__.py") and re.search(rb"extend_path|declare_namesp", data)
    return _NAMESPACE if is_namespace and len(data) <= _SHORT else zlib.crc32(data)


def refuse_overwriting(wheels: Mapping[str, Path], staying: Iterable[Installed]) -> None:
    """Raise if a wheel has another file in the place of one that stays, or of another wheel's."""
    new: defaultdict[str, list[_File]] = defaultdict(list)
    for owner, wheel in wheels.items():
        for file in _files_of(owner, wheel):
            if not _STRAY.match(file.place):
                _compare(new[file.place], file, "Install only one of the two.")
                new[file.place].append(file)
    for each in staying if new else ():
        cure = f"Ask for a variant that fits it, or uninstall {each.name} first."
        for name in each.file_names:
            file = _File(f"the target's {each.name} {each.version}", name, each.info.parent / name)
            _compare(new.get(file.place, ()), file, cure)
            if (folder := name.rpartition("/")[0]) in new and name != file.place:
                # A module hides a namespace package of its name.
                modules = (f for f in new[folder] if f.name.startswith(f"{folder}."))
                _compare(modules, file, cure)


def _compare(files: Iterable[_File], other: _File, cure: str) -> None:
    for file in files:
        if file.owner != other.owner and file.harms(other):
            verb = "overwrite" if file.name == other.name else "hide, or be hidden by,"
            raise BuildError(
                f"{file.owner} would {verb} {other.name}, which belongs to {other.owner}. {cure}"
            )


def _files_of(owner: str, wheel: Path) -> Iterator[_File]:
    with reading_wheel(wheel) as archive:
        is_editable = any(name.startswith("__editable__") for name in archive.namelist())
        for entry in archive.infolist():
            name = _LIBRARY.sub("", entry.filename, count=1)
            if is_editable and name.endswith(".dist-info/top_level.txt"):
                yield from (
                    _File(owner, top, _EDITABLE) for top in archive.read(entry).decode().split()
                )
            elif not _NOT_INSTALLED.match(name):
                is_read = name.endswith("/__init__.py") and entry.file_size <= _SHORT
                yield _File(owner, name, _mark(name, archive.read(entry)) if is_read else entry.CRC)
