"""Recognises the throwaway environments that front ends build in."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from .frontend import option_values, parent_process

# Set by `torch-ext-build wheel` to the folder of the venv that it makes.
OWN_ENVIRONMENT_VARIABLE = "_TORCH_EXT_BUILD_ENV"

# pip's, pdm's and uv's names, with the random part that tempfile gives them.
_BUILD_FOLDERS = re.compile(
    r"/(pip-build-env-\w{8}|pdm-build-env-\w{8}-(shared|overlay)|builds-v\d+/\.tmp\w+)(/|$)"
)
# build's and poetry's names, which a user's own venv may have too.
_BUILD = re.compile(r"(.*/build-env-[a-z0-9_]{8})(/|$)")
_POETRY = re.compile(r".*/tmp[a-z0-9_]{8}/\.venv")


def is_build_environment(path: str | Path) -> bool:
    """Return whether the path lies in an environment that is deleted after the build."""
    if not os.path.isabs(path):
        return False
    own = os.environ.get(OWN_ENVIRONMENT_VARIABLE)
    if _BUILD_FOLDERS.search(str(path)) or (own and _is_inside(path, own)):
        return True
    if match := _BUILD.match(str(path)):
        return _is_private(match[1]) and not _runs_the_front_end(match[1])
    return _is_inside(path, sys.prefix) and _parent_made_this_venv()


def is_isolated() -> bool:
    """Return whether this process runs under a front end's build isolation."""
    return is_build_environment(sys.prefix) or has_build_environment(os.getenv("PYTHONPATH", ""))


def has_build_environment(search_path: str) -> bool:
    return any(map(is_build_environment, search_path.split(os.pathsep)))


def _parent_made_this_venv() -> bool:
    """Whether this venv is poetry's build environment, or that of `build --env-dir`."""
    parent = parent_process()
    if parent.program == "poetry":
        return _POETRY.fullmatch(sys.prefix) is not None
    named = any(option_values(parent.arguments, "--env-dir"))
    return named and parent.program in ("build", "pyproject-build")


def _is_inside(path: str | Path, folder: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_private(folder: str) -> bool:
    """Return whether the folder has the mode that mkdtemp gives, and venv does not."""
    try:
        return os.stat(folder).st_mode & 0o777 == 0o700
    except OSError:
        return True  # one that is already deleted


def _runs_the_front_end(folder: str) -> bool:
    """Whether the front end runs from this folder, which is then the user's own venv."""
    python = parent_process().interpreter
    return python is not None and _is_inside(python.parent, folder)
