"""PEP 517 and 660 hooks that compile a CMake project for the torch it will run with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import one_message
from .prerequisites import require_scikit_build_core

if TYPE_CHECKING:
    from .cmake_build import CMakeBuild
    from .settings import ConfigSettings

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


def _start(config_settings: ConfigSettings | None) -> CMakeBuild:
    # Imported late, so that a missing dependency gives a message and not a traceback.
    require_scikit_build_core()
    from .cmake_build import CMakeBuild

    return CMakeBuild(config_settings)


@one_message
def get_requires_for_build_sdist(config_settings: ConfigSettings | None = None) -> list[str]:
    return _start(config_settings).sdist_requirements()


@one_message
def get_requires_for_build_wheel(config_settings: ConfigSettings | None = None) -> list[str]:
    return _start(config_settings).requirements(editable=False)


@one_message
def get_requires_for_build_editable(config_settings: ConfigSettings | None = None) -> list[str]:
    return _start(config_settings).requirements(editable=True)


@one_message
def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings | None = None
) -> str:
    return _start(config_settings).metadata(metadata_directory, editable=False)


@one_message
def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: ConfigSettings | None = None
) -> str:
    return _start(config_settings).metadata(metadata_directory, editable=True)


@one_message
def build_sdist(sdist_directory: str, config_settings: ConfigSettings | None = None) -> str:
    return _start(config_settings).sdist(sdist_directory)


@one_message
def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _start(config_settings).wheel(wheel_directory, metadata_directory, editable=False)


@one_message
def build_editable(
    wheel_directory: str,
    config_settings: ConfigSettings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _start(config_settings).wheel(wheel_directory, metadata_directory, editable=True)
