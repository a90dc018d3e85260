"""What a setuptools project needs: its tools, and a build folder that holds nothing stale."""

from __future__ import annotations

import configparser
import difflib
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import warn
from ..spec import ConfigSettings
from ..spec.facts import release_of
from ..spec.project_files import imports_pkg_resources

BACKEND = "setuptools.build_meta:__legacy__"  # lets setup.py import its neighbours, as many do
OLDEST_SETUPTOOLS = "70.1"  # the first that makes wheels without the wheel package
_WITHOUT_PKG_RESOURCES = "82"
BUILD_OPTION, _GLOBAL_OPTION = "--build-option", "--global-option"
_OTHER_KEYS = ("editable-mode", "editable_mode", "verbose", "--verbose", "quiet", "--quiet")


def build_tools(root: Path) -> list[str]:
    limit = f",<{_WITHOUT_PKG_RESOURCES}" if imports_pkg_resources(root) else ""
    return [f"setuptools>={OLDEST_SETUPTOOLS}{limit}", "ninja"]


def clear_build_folder(root: Path, scratch: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Remove setuptools' earlier output, and return the variables that force it to rebuild.

    setuptools and ninja trust any file that is newer than its source. So they would package another
    torch's modules, or miss a header with an old date. The folder cannot simply be moved, because
    projects refer to it by name.
    """
    for pattern in ("lib.linux-*", "bdist.linux-*", "temp.linux-*"):
        for folder in (root / "build").glob(pattern):
            shutil.rmtree(folder)
    config = configparser.RawConfigParser()
    config.read(environ.get("DIST_EXTRA_CONFIG", os.devnull), encoding="utf-8")
    config.read_dict({"build": {"force": "1"}})
    with (scratch / "setup.cfg").open("w", encoding="utf-8") as file:
        config.write(file)
    return {"DIST_EXTRA_CONFIG": str(scratch / "setup.cfg")}


def heeded_settings(config: ConfigSettings, version: str, *, editable: bool) -> ConfigSettings:
    """Return config settings in a form that this version of setuptools does not ignore."""
    for key in config.keys() - {BUILD_OPTION, _GLOBAL_OPTION, *_OTHER_KEYS}:
        if close := difflib.get_close_matches(key, (BUILD_OPTION, _GLOBAL_OPTION), cutoff=0.8):
            raise BuildError(f"setuptools would ignore -C {key}. Write it as -C={close[0]}=...")
        warn(f"setuptools has no setting {key}. For setup.py, write -C={BUILD_OPTION}=...")
    if BUILD_OPTION not in config or not (editable or release_of(version) < (64,)):
        return config
    # Only these reach setup.py in an editable build, and under a setuptools before 64.
    given = (config.get(key, []) for key in (_GLOBAL_OPTION, BUILD_OPTION))
    words = [w for each in given for w in (shlex.split(each) if isinstance(each, str) else each)]
    return {**{k: v for k, v in config.items() if k != BUILD_OPTION}, _GLOBAL_OPTION: words}
