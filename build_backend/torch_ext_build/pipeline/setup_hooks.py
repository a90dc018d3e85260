"""The work behind the hooks for setup.py projects: plan, let setuptools build, audit."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._util.errors import BuildError
from ..config import ConfigSettings
from ..config.settings import backend_settings
from ..discover.tools import require_package
from ..model.facts import Sourced
from .finish import deliver, start_build
from .request import Request
from .setup_run import SetupRun

OLDEST_SETUPTOOLS = "70.1"  # the first that makes wheels without the wheel package
TOOLS = (f"setuptools>={OLDEST_SETUPTOOLS}", "ninja")


class SetupBuild:
    def __init__(self, config_settings: ConfigSettings | None) -> None:
        self._request = Request.from_hook(config_settings)
        self._config = backend_settings(config_settings)

    def sdist_requirements(self) -> list[str]:
        return [TOOLS[0], *self._request.locator.missing_torch()]

    def sdist(self, directory: str) -> str:
        settings = replace(self._request.settings, cuda=Sourced("off", "the making of an sdist"))
        with _describing(replace(self._request, settings=settings)):
            return str(_setuptools().build_sdist(directory, self._config))

    def requirements(self, *, editable: bool) -> list[str]:
        missing_torch = self._request.locator.missing_torch()
        try:
            backend = _setuptools()
        except BuildError:
            backend = None
        if missing_torch or backend is None:  # setup.py cannot run yet
            return [*TOOLS, *missing_torch]
        with _describing(self._request):
            if editable:
                return [*TOOLS, *backend.get_requires_for_build_editable(self._config)]
            return [*TOOLS, *backend.get_requires_for_build_wheel(self._config)]

    def metadata(self, directory: str, *, editable: bool) -> str:
        backend = _setuptools()
        with _describing(self._request):
            if editable:
                return str(backend.prepare_metadata_for_build_editable(directory, self._config))
            return str(backend.prepare_metadata_for_build_wheel(directory, self._config))

    def wheel(self, directory: str, metadata_directory: str | None, *, editable: bool) -> str:
        backend = _setuptools()
        hook = backend.build_editable if editable else backend.build_wheel
        plan = start_build(self._request)
        with tempfile.TemporaryDirectory(prefix="torch-ext-build-") as scratch:
            with SetupRun(self._request, plan, compiling=True).active():
                wheel = Path(scratch) / hook(scratch, self._config, metadata_directory)
            return deliver(wheel, Path(directory), self._request, plan, editable=editable)


def _setuptools() -> Any:
    require_package("setuptools", OLDEST_SETUPTOOLS)
    # The legacy backend differs only in letting setup.py import its neighbours, as many do.
    return importlib.import_module("setuptools.build_meta").__legacy__


@contextlib.contextmanager
def _describing(request: Request) -> Iterator[None]:
    """Run setup.py for its metadata. That needs torch only if setup.py itself imports it."""
    _setuptools()
    try:
        request.locator.locate_torch()
    except BuildError as no_torch:
        try:
            yield
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise BuildError(f"setup.py imports torch, but {no_torch}") from None
    else:
        with SetupRun(request, request.plan(), compiling=False).active():
            yield
