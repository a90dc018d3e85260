"""Refuses a wheel that would overwrite or hide a file of another distribution."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import decode, read_text
from ...wheel.archive import reading_wheel
from ..sources.installed import Installed

_LIBRARY = re.compile(r"[^/]+\.data/(?:pure|plat)lib/")
_MODULE = re.compile(r"(.+?)(?:/__init__)?(?:\.py|\.(?:cpython-[^./]+|abi3)\.so)")
# Many wheels have these by mistake, and nothing imports them.
_STRAY = re.compile(
    r"(tests?|docs?|examples?|benchmarks?)(/|$)|([A-Z][A-Z_-]+(\.(md|rst|txt))?|\.[^/]+)$"
    r"|(setup|build_backend|conftest)$"
)
_NAMESPACE = "only declares a namespace package"
_SHORT = 2000  # bytes, of a file that may only declare a namespace
_NOT_INSTALLED = re.compile(r"[^/]+\.(dist-info|data)/|.*(/|\.pyc)$")
_OUTSIDE = re.compile(r"[^/]+\.data/(?:(scripts)|data)/")
_PREFIX = "../../../"  # of the environment, as a RECORD has it


@dataclass(frozen=True)
class _File:
    owner: str
    name: str  # relative to site-packages
    content: int | str | Path  # its CRC-32, _NAMESPACE, a text that equals no other, or its place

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
        if self.content == theirs == _NAMESPACE:
            return False
        return (self.name, self.content) != (other.name, theirs)


def _mark(name: str, data: bytes) -> int | str:
    is_namespace = name.endswith("/__init__.py") and re.search(rb"extend_path|declare_namesp", data)
    return _NAMESPACE if is_namespace and len(data) <= _SHORT else zlib.crc32(data)


def refuse_overwriting(
    wheels: Mapping[str, Path],
    editables: Mapping[str, Path],
    staying: Iterable[Installed],
    site: Path,
) -> None:
    """Raise if a wheel has another file in the place of one that stays, or of another wheel's.

    `editables` are the folders of the editable wheels, and `site` is where all go.
    """
    new: defaultdict[str, list[_File]] = defaultdict(list)
    for owner, wheel in wheels.items():
        for file in _files_of(owner, wheel, editables.get(owner)):
            if not _STRAY.match(file.place.removeprefix(_PREFIX)):
                # Packages that are released together may both have a command, as in FastAPI.
                others = [] if file.name.startswith(_PREFIX) else new[file.place]
                _compare(
                    others,
                    file,
                    "Install only one of the two: --no-install-package leaves one out.",
                )
                new[file.place].append(file)
    for each in staying if new else ():
        cure = f"Ask for a variant that fits it, or uninstall {each.name} first."
        is_here = each.info.parent == site
        for file in _installed_files(each):
            if is_here or not file.name.startswith(_PREFIX):
                _compare(new.get(file.place, ()), file, cure)
            if (folder := file.name.rpartition("/")[0]) in new and file.name != file.place:
                # A module hides a namespace package of its name. So does a package elsewhere.
                is_apart = not (is_here or (each.info.parent / folder / "__init__.py").exists())
                hiders = (f for f in new[folder] if is_apart or f.name.startswith(f"{folder}."))
                _compare((f for f in hiders if f.content != _NAMESPACE), file, cure)


def _installed_files(installed: Installed) -> Iterator[_File]:
    owner, site = f"the target's {installed.name} {installed.version}", installed.info.parent
    yield from (_File(owner, name, site / name) for name in installed.file_names)
    if installed.is_editable and installed.folder:
        paths = (read_text(site / name) for name in installed.file_names if name.endswith(".pth"))
        tops = installed.text("top_level.txt")
        own = _editable_files(owner, installed.folder, tops, "\n".join(paths))
        yield from (file for file in own if file.name not in installed.file_names)


def _editable_files(owner: str, root: Path, tops: str, paths: str) -> Iterator[_File]:
    """Yield the top-level modules and packages that an editable serves from its folder.

    `tops` is the text of its top_level.txt, and `paths` that of its .pth files.
    """
    listed = [Path(line) for line in paths.splitlines() if line.startswith("/")]
    for folder in listed or (root, root / "src", root / "python"):
        for path in (*folder.glob("*/__init__.py"), *folder.glob("*.py"), *folder.glob("*.so")):
            file = _File(owner, str(path.relative_to(folder)), owner)
            is_served = file.place in tops.split() if tops else listed and file.place != "setup"
            is_package = path.name == "__init__.py"
            if is_served and not (is_package and _mark(file.name, path.read_bytes()) == _NAMESPACE):
                yield file


def _compare(files: Iterable[_File], other: _File, cure: str) -> None:
    for file in files:
        if file.owner != other.owner and file.harms(other):
            verb = "overwrite" if file.name == other.name else "hide, or be hidden by,"
            name = other.name.removeprefix(_PREFIX)
            raise BuildError(
                f"{file.owner} would {verb} {name}, which belongs to {other.owner}. {cure}"
            )


def _files_of(owner: str, wheel: Path, editable: Path | None) -> Iterator[_File]:
    with reading_wheel(wheel) as archive:

        def text_of(suffix: str) -> str:
            names = (name for name in archive.namelist() if name.endswith(suffix))
            return "\n".join(decode(archive.read(name)) for name in names if name.count("/") < 2)

        if editable:
            yield from _editable_files(owner, editable, text_of("/top_level.txt"), text_of(".pth"))
        for folder in zipfile.Path(wheel).iterdir() if text_of("/entry_points.txt") else ():
            points = PathDistribution(folder).entry_points if folder.name.endswith("-info") else ()
            commands = (point.name for point in points if point.group.endswith("_scripts"))
            yield from (_File(owner, f"{_PREFIX}bin/{command}", owner) for command in commands)
        for entry in archive.infolist():
            name = _LIBRARY.sub("", entry.filename, count=1)
            name = _OUTSIDE.sub(lambda found: _PREFIX + "bin/" * bool(found[1]), name, count=1)
            if not _NOT_INSTALLED.match(name):
                is_read = name.endswith("/__init__.py") and entry.file_size <= _SHORT
                yield _File(owner, name, _mark(name, archive.read(entry)) if is_read else entry.CRC)
