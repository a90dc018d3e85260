"""Calls an unmodified project's own build backend under the plan, as a PEP 517 front end."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name

from ..._util.environ import prepend
from ..._util.errors import BuildError, pip_install
from ..._util.log import log_output
from ...builder.build import build_wheel
from ...builder.request import COMMAND_VARIABLE, Request
from ...builder.session import Session, open_session
from ...builder.setup_py import build_folder, build_tools
from ...probe.isolation import OWN_ENVIRONMENT_VARIABLE
from ...probe.target import STAGE_VARIABLE
from ...spec import ConfigSettings
from ...spec.plan import Plan
from ...spec.settings import as_variables, backend_settings
from ...wheel.archive import UnpackedWheel
from .build_env import BuildEnvironment, parse_requirement

try:
    import build
    import pyproject_hooks
except ImportError as error:  # the other commands work without them
    _MISSING = error.name
else:
    _MISSING = None

_OWN_BACKENDS = ("torch_ext_build", "torch_ext_build.setuptools")
_OWN_REQUIREMENTS = ("packaging>=23.2", "tomli; python_version < '3.11'")


@dataclass(frozen=True)
class BackendCaller:
    request: Request
    config: ConfigSettings
    venv: BuildEnvironment | None
    python: Path
    editable: bool

    @classmethod
    def open(
        cls,
        request: Request,
        config: ConfigSettings,
        scratch: Path,
        *,
        provided: Collection[str],
        editable: bool,
    ) -> BackendCaller:
        """Make the build's venv in `scratch`. `provided` are requirements not to install in it."""
        if _MISSING:
            raise BuildError(f"{_MISSING} is not installed. Run: {pip_install('build')}")
        target, torch_root = request.locator.locate_torch()
        python, venv = target.interpreter, None
        if request.isolated:
            venv = BuildEnvironment(scratch / "env", python, torch_root, provided)
        config = {**config, "torch.python": str(python.executable)}
        return cls(request, config, venv, venv.python if venv else python.executable, editable)

    @property
    def _backend(self) -> str:
        return str(self.request.project.table("build-system").get("build-backend", "setuptools"))

    @property
    def _kind(self) -> Literal["editable", "wheel"]:
        return "editable" if self.editable else "wheel"

    def make_metadata(self, output: Path) -> Path:
        """Return the project's METADATA file. A wheel is built if there is no other way."""
        is_own = self._backend in _OWN_BACKENDS
        config = self.config if is_own else backend_settings(self.config)

        def prepare(plan: Plan | None) -> str | None:
            with self._session(plan) as session, self._builder(session) as builder:
                return builder.prepare("wheel", output, config)

        if self.venv:
            self._install_requirements(self.venv, is_own=is_own)
        if folder := prepare(None) if is_own else self.request.with_plan(prepare):
            return Path(folder, "METADATA")
        # The backend cannot tell without building.
        return UnpackedWheel(output / self.make_wheel(output), output / "files").metadata_file

    def make_wheel(self, output: Path) -> str:
        """Build a finished wheel into `output`, and return its file name."""
        is_own = self._backend in _OWN_BACKENDS
        if self.venv:
            self._install_requirements(self.venv, is_own=is_own)
        if is_own:  # it plans and finishes by itself
            with self._session(None) as session, self._builder(session) as builder:
                return Path(builder.build(self._kind, output, self.config)).name
        scripts = self.python.parent
        return build_wheel(
            self.request, self._call_backend, output, editable=self.editable, scripts=scripts
        )

    def _call_backend(self, session: Session, _plan: Plan, staging: Path) -> str:
        with (
            build_folder(session.root, session.build_key, session.scratch) as variables,
            self._builder(session) as builder,
        ):
            session.environ |= variables
            return Path(builder.build(self._kind, staging, backend_settings(self.config))).name

    def _install_requirements(self, venv: BuildEnvironment, *, is_own: bool) -> None:
        """Install the declared build requirements, and then those that the backend asks for."""

        def ask_backend(plan: Plan | None) -> set[str]:
            config = self.config if is_own else backend_settings(self.config)
            with self._session(plan) as session, self._builder(session) as builder:
                return builder.get_requires_for_build(self._kind, config)

        with self._session(None) as session, self._builder(session) as builder:
            declared = builder.build_system_requires
        venv.install({*declared, *self._extra_tools(declared)})
        venv.install(ask_backend(None) if is_own else self.request.with_plan(ask_backend))

    def _extra_tools(self, declared: set[str]) -> list[str]:
        """Return the build tools to install besides the declared ones, whose versions win."""
        specifiers = {
            canonicalize_name(r.name): r.specifier for r in map(parse_requirement, declared)
        }
        tools = []
        if self._backend in _OWN_BACKENDS or "torch-ext-build" in specifiers:
            tools += [*_OWN_REQUIREMENTS, "scikit-build-core>=1.1"]
        if "setuptools" in self._backend or (self.request.project.root / "setup.py").is_file():
            setuptools, *others = build_tools(self.request.project.root)
            own = specifiers.get(canonicalize_name("setuptools"))
            # 81 is within every range that `build_tools` asks for.
            is_open = own is None or own.contains("81")
            tools += [*others, "wheel", *([setuptools] if is_open else [])]
        return tools

    def _session(self, plan: Plan | None) -> contextlib.AbstractContextManager[Session]:
        scripts = self.python.parent
        return open_session(self.request, plan, writes_in_project=plan is not None, scripts=scripts)

    @contextlib.contextmanager
    def _builder(self, session: Session) -> Iterator[build.ProjectBuilder]:
        """Yield a `build.ProjectBuilder` that runs in the session, and turn its errors into ours.

        The project's backend can import torch_ext_build, which gets the settings through variables.
        """
        (session.scratch / "backend").mkdir()
        (session.scratch / "backend/torch_ext_build").symlink_to(Path(__file__).parents[2])
        environ = session.environ
        environ["PYTHONPATH"] = prepend(
            environ.get("PYTHONPATH", ""), str(session.scratch / "backend")
        )
        environ |= as_variables(self.config)
        if command := self.request.command:
            environ[COMMAND_VARIABLE] = json.dumps(asdict(command))
        if self.venv:
            environ[OWN_ENVIRONMENT_VARIABLE] = str(self.venv.folder)
        elif stage := environ.get(STAGE_VARIABLE):  # before the target's older copies
            environ["PYTHONPATH"] += os.pathsep + stage
        try:
            with _warnings_as_output():
                yield build.ProjectBuilder(session.root, str(self.python), session.run)
        except build.BuildBackendException as error:
            if isinstance(error.exception, BuildError | OSError):
                raise error.exception from None
            if isinstance(error.exception, pyproject_hooks.BackendUnavailable):
                cause = f"{error.exception} {error.exception.traceback or ''}".strip().splitlines()
                raise BuildError(
                    f"the build backend {self._backend} cannot be imported ({cause[-1]}). List it "
                    "in [build-system] requires or, with --no-isolation, install it in the target."
                ) from None
            raise BuildError(f"the build backend failed: {error.exception}") from None
        except build.BuildException as error:
            raise BuildError(f"{error}. Correct pyproject.toml.") from None


@contextlib.contextmanager
def _warnings_as_output() -> Iterator[None]:
    """Log the backend's warnings, which pyproject_hooks raises again in this process."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: log_output(str(message).splitlines())
        yield
