"""What a setuptools project needs: its tools, and a build folder that holds nothing stale."""

from __future__ import annotations

import configparser
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..spec.project_files import imports_pkg_resources, project_files

BACKEND = "setuptools.build_meta:__legacy__"  # lets setup.py import its neighbours, as many do
OLDEST_SETUPTOOLS = "70.1"  # the first that makes wheels without the wheel package
_WITHOUT_PKG_RESOURCES = "82"


def build_tools(root: Path) -> list[str]:
    limit = f",<{_WITHOUT_PKG_RESOURCES}" if imports_pkg_resources(root) else ""
    return [f"setuptools>={OLDEST_SETUPTOOLS}{limit}", "ninja"]


@contextlib.contextmanager
def build_folder(root: Path, build_key: str, scratch: Path) -> Iterator[dict[str, str]]:
    """Remove setuptools' stale output, and yield the variables that force it to rebuild.

    setuptools trusts any file that is newer than its source. So it would package another torch's
    modules, or a file that a killed build had half written. The folder cannot simply be moved,
    because projects refer to it by name.
    """
    build, mark = root / "build", f"plan-{build_key}"
    stale = [*build.glob("lib.linux-*"), *build.glob("bdist.linux-*")]
    # ninja keeps its objects there, and knows which are whole.
    stale += [
        folder for folder in build.glob("temp.linux-*") if not _is_current(folder / mark, root)
    ]
    for folder in stale:
        shutil.rmtree(folder)
    config = configparser.RawConfigParser()
    config.read(os.environ.get("DIST_EXTRA_CONFIG", os.devnull), encoding="utf-8")
    config.read_dict({"build": {"force": "1"}})
    with (scratch / "setup.cfg").open("w", encoding="utf-8") as file:
        config.write(file)
    try:
        yield {"DIST_EXTRA_CONFIG": str(scratch / "setup.cfg")}
    finally:
        for folder in build.glob("temp.linux-*"):
            with contextlib.suppress(OSError):  # on a full disk, the objects are compiled again
                (folder / mark).touch()


def _is_current(mark: Path, root: Path) -> bool:
    """Whether objects from the build that left `mark` can be reused.

    They cannot if a source has since been replaced by one with an older date, as `cp -p` and rsync
    do, because ninja would miss that.
    """
    if not mark.exists():
        return False
    built = mark.stat().st_mtime_ns
    for path in project_files(root):
        with contextlib.suppress(OSError):
            status = path.stat()
            is_output = path.is_relative_to(root / "build")
            if status.st_mtime_ns < built < status.st_ctime_ns and not is_output:
                return False
    return True
