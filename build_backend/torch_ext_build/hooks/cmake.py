"""Implements the hooks for CMake projects, on top of scikit-build-core."""

from __future__ import annotations

import os
from pathlib import Path

from scikit_build_core import build as scikit_build

from .._util.errors import BuildError
from ..builder.build import build_wheel
from ..builder.cmake import kept_build_folder, refuse_semicolon, write_cmake_package
from ..builder.request import Request
from ..builder.session import Session, open_session
from ..probe.tools import require_cmake_and_ninja, require_python_headers
from ..spec import ConfigSettings
from ..spec.plan import Plan
from ..spec.settings import backend_settings

_BACKEND = "scikit_build_core.build"


class CMakeBuild:
    def __init__(self, config_settings: ConfigSettings | None) -> None:
        self._request = Request.from_hook(config_settings)
        self._config = backend_settings(config_settings)

    def sdist_requirements(self) -> list[str]:
        return scikit_build.get_requires_for_build_sdist(self._config)

    def sdist(self, directory: str) -> str:
        return scikit_build.build_sdist(directory, self._config)

    def requirements(self, *, editable: bool) -> list[str]:
        if editable:
            tools = scikit_build.get_requires_for_build_editable(self._config)
        else:
            tools = scikit_build.get_requires_for_build_wheel(self._config)
        return [*tools, *self._request.locator.missing_torch()]

    def metadata(self, directory: str, *, editable: bool) -> str:
        if not hasattr(scikit_build, "prepare_metadata_for_build_wheel"):
            raise BuildError(
                "scikit-build-core's `if.failed` overrides are not supported. "
                "Remove them from pyproject.toml."
            )
        # scikit-build-core looks for CMake here already.
        require_cmake_and_ninja()
        hook = f"prepare_metadata_for_build_{'editable' if editable else 'wheel'}"
        with open_session(self._request.spec(None), writes_in_project=False) as session:
            return str(session.call_hook(_BACKEND, hook, directory, self._config))

    def wheel(self, directory: str, metadata_directory: str | None, *, editable: bool) -> str:
        project = self._request.project
        elsewhere = "source-dir" in project.table("tool", "scikit-build", "cmake")
        has_cmake = elsewhere or (project.root / "CMakeLists.txt").exists()
        if not has_cmake and (project.root / "setup.py").exists():
            raise BuildError(
                "this project has a setup.py and no CMakeLists.txt. "
                'Set build-backend = "torch_ext_build.setuptools" in pyproject.toml.'
            )
        require_cmake_and_ninja()
        require_python_headers()
        refuse_semicolon(str(project.root))
        kept = kept_build_folder(project, self._config)

        def call(session: Session, folder: Path) -> str:
            assert session.spec.plan is not None
            package = session.scratch / "TorchExt"
            write_cmake_package(package, session.spec.plan, session.build_key)
            if kept:
                session.environ["SKBUILD_BUILD_DIR"] = os.path.join(kept, session.build_key)
            config = {**self._config, "cmake.define.TorchExt_DIR": str(package)}
            hook = "build_editable" if editable else "build_wheel"
            arguments = (str(folder), config, metadata_directory)
            return str(session.call_hook(_BACKEND, hook, *arguments))

        def build(plan: Plan) -> str:
            return build_wheel(
                self._request.spec(plan, editable=editable),
                self._request.locator,
                call,
                Path(directory),
                metadata_directory,
                own_cmake=True,
                writes_in_project=bool(kept) or editable,
            )[0].name

        return self._request.with_plan(build)
