"""PEP 517 and 660 hooks that compile a CMake project for the torch it will run with."""

from __future__ import annotations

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

    require_package("scikit-build-core", "1.1")
    from .hooks.cmake import CMakeBuild

    return CMakeBuild(config_settings)


_hooks = Hooks(_start)
get_requires_for_build_sdist = _hooks.get_requires_for_build_sdist
get_requires_for_build_wheel = _hooks.get_requires_for_build_wheel
get_requires_for_build_editable = _hooks.get_requires_for_build_editable
prepare_metadata_for_build_wheel = _hooks.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = _hooks.prepare_metadata_for_build_editable
build_sdist = _hooks.build_sdist
build_wheel = _hooks.build_wheel
build_editable = _hooks.build_editable
