"""The eight hooks of PEP 517 and 660, written once for both kinds of project."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

from .._util.errors import BuildError, expected_failures
from .._util.log import PREFIX, Sink, logging_to
from .._util.redact import redact
from ..launcher import JOURNAL_VARIABLE, journal
from ..spec import ConfigSettings

P = ParamSpec("P")
R = TypeVar("R")


class _ToOuterBuild(Sink):
    """Passes messages to the command that has called this hook."""

    def message(self, text: str, *, important: bool) -> None:
        journal.record("message", json.dumps([text, important]))


def handle_build_errors(hook: Callable[P, R]) -> Callable[P, R]:
    """Turn a BuildError into one message and exit status 1. Bugs keep their traceback."""

    @functools.wraps(hook)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        is_inner = JOURNAL_VARIABLE in os.environ
        try:
            with expected_failures(), logging_to(_ToOuterBuild() if is_inner else Sink()):
                return hook(*args, **kwargs)
        except BuildError as error:
            sys.stdout.flush()
            journal.record("error", json.dumps([str(error), error.missing_module]))
            raise SystemExit(1 if is_inner else f"{PREFIX}error: {redact(str(error))}") from None

    return wrapper


class Build(Protocol):
    """What a kind of project implements: CMakeBuild or SetupBuild."""

    def sdist_requirements(self) -> list[str]: ...

    def sdist(self, directory: str) -> str: ...

    def requirements(self, *, editable: bool) -> list[str]: ...

    def metadata(self, directory: str, *, editable: bool) -> str: ...

    def wheel(self, directory: str, metadata_directory: str | None, *, editable: bool) -> str: ...


class Hooks:
    def __init__(self, start: Callable[[ConfigSettings | None], Build]) -> None:
        self._start = start

    @handle_build_errors
    def get_requires_for_build_sdist(
        self, config_settings: ConfigSettings | None = None
    ) -> list[str]:
        return self._start(config_settings).sdist_requirements()

    @handle_build_errors
    def get_requires_for_build_wheel(
        self, config_settings: ConfigSettings | None = None
    ) -> list[str]:
        return self._start(config_settings).requirements(editable=False)

    @handle_build_errors
    def get_requires_for_build_editable(
        self, config_settings: ConfigSettings | None = None
    ) -> list[str]:
        return self._start(config_settings).requirements(editable=True)

    @handle_build_errors
    def prepare_metadata_for_build_wheel(
        self, metadata_directory: str, config_settings: ConfigSettings | None = None
    ) -> str:
        return self._start(config_settings).metadata(metadata_directory, editable=False)

    @handle_build_errors
    def prepare_metadata_for_build_editable(
        self, metadata_directory: str, config_settings: ConfigSettings | None = None
    ) -> str:
        return self._start(config_settings).metadata(metadata_directory, editable=True)

    @handle_build_errors
    def build_sdist(
        self, sdist_directory: str, config_settings: ConfigSettings | None = None
    ) -> str:
        return self._start(config_settings).sdist(sdist_directory)

    @handle_build_errors
    def build_wheel(
        self,
        wheel_directory: str,
        config_settings: ConfigSettings | None = None,
        metadata_directory: str | None = None,
    ) -> str:
        return self._start(config_settings).wheel(
            wheel_directory, metadata_directory, editable=False
        )

    @handle_build_errors
    def build_editable(
        self,
        wheel_directory: str,
        config_settings: ConfigSettings | None = None,
        metadata_directory: str | None = None,
    ) -> str:
        return self._start(config_settings).wheel(
            wheel_directory, metadata_directory, editable=True
        )
