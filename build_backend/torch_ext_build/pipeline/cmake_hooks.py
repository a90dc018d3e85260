"""The work behind the hooks for CMake projects: plan, let scikit-build-core build, audit."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scikit_build_core import build as scikit_build
from scikit_build_core.errors import CMakeConfigError, CMakeNotFoundError, NinjaNotFoundError

from .._util.errors import BuildError, pip_install
from .._util.run import environment
from ..builders.cmake import write_cmake_package
from ..config import ConfigSettings
from ..config.settings import backend_settings
from ..discover.compiler import compiler_variables
from ..discover.tools import require_cmake_and_ninja
from ..model.plan import Plan
from ..planning.report import build_folder_name
from .finish import deliver, start_build
from .request import Request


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
        with _tool_errors_as_messages():
            if editable:
                return scikit_build.prepare_metadata_for_build_editable(directory, self._config)
            return scikit_build.prepare_metadata_for_build_wheel(directory, self._config)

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
        plan = start_build(self._request)
        hook = scikit_build.build_editable if editable else scikit_build.build_wheel
        with tempfile.TemporaryDirectory(prefix="torch-ext-build-") as scratch:
            package = Path(scratch) / "TorchExt"
            write_cmake_package(package, plan, project.name)
            config = {**self._config, "cmake.define.TorchExt_DIR": str(package)}
            with environment(self._variables(plan)), _tool_errors_as_messages():
                wheel = Path(scratch) / hook(scratch, config, metadata_directory)
            return deliver(wheel, Path(directory), self._request, plan, editable=editable)

    def _variables(self, plan: Plan) -> dict[str, str]:
        variables = {"CMAKE_BUILD_PARALLEL_LEVEL": str(plan.jobs.value), **compiler_variables()}
        kept_folder = (
            os.environ.get("SKBUILD_BUILD_DIR")
            or self._config.get("build-dir")
            or self._config.get("skbuild.build-dir")
            or self._request.project.table("tool", "scikit-build").get("build-dir")
        )
        if isinstance(kept_folder, str) and kept_folder:
            variables["SKBUILD_BUILD_DIR"] = os.path.join(kept_folder, build_folder_name(plan))
        return variables


@contextlib.contextmanager
def _tool_errors_as_messages() -> Iterator[None]:
    try:
        yield
    except CMakeNotFoundError as error:
        raise BuildError(f"{error}. Run: {pip_install('--upgrade', 'cmake')}") from None
    except NinjaNotFoundError as error:
        raise BuildError(f"{error}. Run: {pip_install('--upgrade', 'ninja')}") from None
    except CMakeConfigError as error:
        raise BuildError(f"{error}. Correct it in [tool.scikit-build].") from None
