"""Adds torch, or a package that it pins, to a folder if the command line names it."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ..._util.errors import BuildError
from ...wheel.archive import reading_wheel
from ..outcome import PUBLISHED, Outcome
from ..resolve.pip import Pip
from ..sources.installed import Installed, needed_by
from ..sources.source import Source, sources_of
from ..sources.wanted import Wanted
from ..targets import tie_torch
from ..workspace import Workspace


def _asked_for(workspace: Workspace, wanted: Wanted) -> list[Source]:
    """Return the named packages that come with torch, and what they need."""
    roots = [source for source in wanted.typed if source.name in workspace.image_packages]
    if not wanted.no_deps or wanted.lock:
        if any(root.name == "torch" for root in roots):
            roots += sources_of(workspace.installed["torch"].requirements, [""])
        roots = needed_by({n: workspace.installed[n] for n in workspace.image_packages}, roots)
    return [source for source in roots if source.name not in wanted.left_out]


def add_needs_of_torch(workspace: Workspace, wanted: Wanted) -> None:
    """Have pip resolve those that torch does not pin, like any other dependency."""
    settled = {*workspace.image_packages, *(wanted.lock.packages if wanted.lock else ())}
    needed = (source for source in _asked_for(workspace, wanted) if source.name not in settled)
    wanted.sources += [replace(source, extras=source.extras.replace("[]", "")) for source in needed]


def fetch_torch(
    workspace: Workspace, wanted: Wanted, pip: Pip, known: Collection[str]
) -> Iterator[Outcome]:
    """Download the very wheels that the target has."""
    names = {source.name for source in _asked_for(workspace, wanted)} & workspace.image_packages
    if not (names := names.difference(known)):
        return
    tie_torch(workspace.routes, wanted)
    with workspace.progress.task("pip", "downloading torch", is_brief=True):
        files = pip.download([f"{name}==={workspace.installed[name].version}" for name in names])
    for wheel in sorted(files):
        name, version, *_ = parse_wheel_filename(wheel.name)
        if other := _first_difference(wheel, workspace.installed[name]):
            raise BuildError(
                f"the index's {wheel.name} is another build than the target's: {other} differs. "
                f"Name the index that has the target's, or leave {name} out."
            )
        outcome = Outcome(name, str(version), PUBLISHED, "index", "the target's, as asked for")
        yield replace(outcome, wheel=wheel, is_minor=name != "torch")


def _first_difference(wheel: Path, installed: Installed) -> str | None:
    with reading_wheel(wheel) as archive:
        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
            path = installed.info.parent / entry.filename
            is_own = not entry.filename.partition("/")[0].endswith((".dist-info", ".data"))
            if is_own and not (path.is_file() and zlib.crc32(path.read_bytes()) == entry.CRC):
                return entry.filename
    return None
