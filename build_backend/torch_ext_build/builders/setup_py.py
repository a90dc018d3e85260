"""What a setuptools project needs: its tools, and a build folder that holds nothing stale."""

from __future__ import annotations

import configparser
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..config.habits import imports_pkg_resources

BACKEND = "setuptools.build_meta:__legacy__"  # lets setup.py import its neighbours, as many do
OLDEST_SETUPTOOLS = "70.1"  # the first that makes wheels without the wheel package
_WITHOUT_PKG_RESOURCES = "82"


def build_tools(root: Path) -> list[str]:
    limit = f",<{_WITHOUT_PKG_RESOURCES}" if imports_pkg_resources(root) else ""
    return [f"setuptools>={OLDEST_SETUPTOOLS}{limit}", "ninja"]


@contextlib.contextmanager
def build_folder(root: Path, build_key: str, scratch: Path) -> Iterator[dict[str, str]]:
    """Yield the variables that give setuptools a folder of this plan's own under build/.

    It trusts any file there that is newer than its source. So it would package another torch's
    modules, or a file that a killed build had half written.
    """
    folder = root / "build" / build_key
    finished = folder / "finished"
    if not finished.exists():
        for stale in (*folder.glob("lib*"), *folder.glob("bdist*"), *folder.glob("scripts*")):
            shutil.rmtree(stale)
    with contextlib.suppress(NotADirectoryError):
        finished.unlink(missing_ok=True)
    config = configparser.RawConfigParser()
    config.read(os.environ.get("DIST_EXTRA_CONFIG", os.devnull), encoding="utf-8")
    config.read_dict({"build": {"build_base": f"build/{build_key}"}})
    with (scratch / "setup.cfg").open("w", encoding="utf-8") as file:
        config.write(file)
    yield {"DIST_EXTRA_CONFIG": str(scratch / "setup.cfg")}
    if folder.is_dir():
        finished.touch()
