"""Implements the hooks for setup.py projects, on top of setuptools."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from .._util.errors import BuildError
from ..builder.build import build_wheel
from ..builder.request import Request
from ..builder.session import Session, open_session
from ..builder.setup_py import BACKEND, OLDEST_SETUPTOOLS, build_tools, heeded_settings
from ..probe.tools import is_satisfied, require_package, require_python_headers
from ..probe.torch import probe_torch, read_torch
from ..spec import ConfigSettings
from ..spec.facts import Sourced
from ..spec.plan import Plan
from ..spec.settings import backend_settings


class SetupBuild:
    def __init__(self, config_settings: ConfigSettings | None) -> None:
        self._request = Request.from_hook(config_settings)
        self._config = backend_settings(config_settings)
        self._tools = build_tools(self._request.project.root)

    def sdist_requirements(self) -> list[str]:
        return [self._tools[0], *self._request.locator.missing_torch()]

    def sdist(self, directory: str) -> str:
        settings = self._request.settings
        if settings.cuda.value == "on":  # an sdist compiles nothing
            settings = replace(settings, cuda=Sourced("auto", "the making of an sdist"))
        request = replace(self._request, settings=settings)
        return str(_call_metadata_hook(request, "build_sdist", directory, self._config))

    def requirements(self, *, editable: bool) -> list[str]:
        missing_torch = self._request.locator.missing_torch()
        # setup.py cannot run yet if it needs another setuptools than this environment's.
        if missing_torch or not is_satisfied(self._tools[0]):
            return [*self._tools, *missing_torch]
        hook = f"get_requires_for_build_{'editable' if editable else 'wheel'}"
        return [*self._tools, *_call_metadata_hook(self._request, hook, self._config)]

    def metadata(self, directory: str, *, editable: bool) -> str:
        hook = f"prepare_metadata_for_build_{'editable' if editable else 'wheel'}"
        return str(_call_metadata_hook(self._request, hook, directory, self._config))

    def wheel(self, directory: str, metadata_directory: str | None, *, editable: bool) -> str:
        require_package("setuptools", OLDEST_SETUPTOOLS)
        require_python_headers()
        request, hook = self._request, "build_editable" if editable else "build_wheel"
        config = heeded_settings(self._config, OLDEST_SETUPTOOLS, editable=editable)

        def call(session: Session, folder: Path) -> str:
            return str(session.call_hook(BACKEND, hook, str(folder), config, metadata_directory))

        def build(plan: Plan) -> str:
            spec, output = request.spec(plan, editable=editable), Path(directory)
            return build_wheel(spec, request.locator, call, output, metadata_directory)[0].name

        return request.with_plan(build)


def _call_metadata_hook(request: Request, hook: str, *arguments: object) -> Any:
    """Call a hook that compiles nothing. With no torch, it works unless setup.py imports torch."""
    require_package("setuptools", OLDEST_SETUPTOOLS)

    def call(plan: Plan | None) -> Any:
        with open_session(request.spec(plan)) as session:
            return session.call_hook(BACKEND, hook, *arguments)

    try:
        target, root = request.locator.locate_torch()
    except BuildError as no_torch:
        try:
            return call(None)
        except BuildError as error:
            if error.missing_module != "torch":
                raise
            raise BuildError(f"setup.py imports torch, but {no_torch}") from None
    try:  # torch's files tell enough for this, and setup.py will import it anyway
        return replace(request, known_torch=read_torch(root)).with_plan(call, compiles=False)
    except BuildError:
        if not (torch := probe_torch(target.interpreter, root)).is_broken:
            raise
    return replace(request, known_torch=torch).with_plan(call, compiles=False)
