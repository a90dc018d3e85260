"""PEP 517 and 660 hooks that run a setup.py project against the torch it will run with."""

from __future__ import annotations

import sys

from .hooks import Build, Hooks
from .spec import ConfigSettings

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _start(config_settings: ConfigSettings | None) -> Build:
    # Imported late, so that a missing dependency gives a message and not a traceback.
    from .probe.tools import require_package

    require_package("packaging", "23.2")
    if sys.version_info < (3, 11):
        require_package("tomli", "1.2.2")
    from .hooks.setup_py import SetupBuild

    return SetupBuild(config_settings)


_hooks = Hooks(_start)
get_requires_for_build_sdist = _hooks.get_requires_for_build_sdist
get_requires_for_build_wheel = _hooks.get_requires_for_build_wheel
get_requires_for_build_editable = _hooks.get_requires_for_build_editable
prepare_metadata_for_build_wheel = _hooks.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = _hooks.prepare_metadata_for_build_editable
build_sdist = _hooks.build_sdist
build_wheel = _hooks.build_wheel
build_editable = _hooks.build_editable
