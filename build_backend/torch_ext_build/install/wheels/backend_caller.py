"""Calls an unmodified project's own build backend under the plan, as a PEP 517 front end."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.log import log_output
from ..._util.run import prepend
from ...builder.build import build_wheel
from ...builder.request import COMMAND_VARIABLE, Request
from ...builder.session import Session, open_session
from ...builder.setup_py import build_tools, heeded_settings
from ...probe.isolation import OWN_ENVIRONMENT_VARIABLE
from ...probe.target import STAGE_VARIABLE
from ...probe.tools import require_package
from ...spec import ConfigSettings
from ...spec.build_spec import BuildSpec
from ...spec.pyproject import Project
from ...spec.settings import as_variables
from ...wheel.archive import UnpackedWheel
from ..sources.installed import Installed, installed_in
from .build_env import BuildEnvironment, parse_requirement

if TYPE_CHECKING:
    import build

_OWN_BACKENDS = ("torch_ext_build", "torch_ext_build.setuptools")
_OWN_REQUIREMENTS = ("packaging>=23.2", "tomli; python_version < '3.11'")


def backend_of(project: Project) -> str:
    return str(project.table("build-system").get("build-backend", "setuptools"))


def plans_itself(project: Project) -> bool:
    """Whether a project's backend is ours, which plans and finishes its build by itself."""
    return backend_of(project) in _OWN_BACKENDS


@dataclass(frozen=True)
class BackendCaller:
    request: Request
    venv: BuildEnvironment | None
    scratch: Path

    @property
    def _backend(self) -> str:
        return backend_of(self.request.project)

    @property
    def _python(self) -> Path:
        return self.venv.python if self.venv else self.request.locator.target.interpreter.executable

    def with_requirements(self, spec: BuildSpec, provided: Collection[str]) -> BuildSpec:
        """Install the build requirements, except the `provided`, and add them to the spec."""
        if not (venv := self.venv):
            return spec
        if venv.asked_for != (asking := (spec.plan and spec.plan.cuda, spec.environ)):
            with self._builder(spec) as builder:
                declared = builder.build_system_requires
                venv.install({*declared, *self._extra_tools(declared)}, provided)
                asked = builder.get_requires_for_build(_kind(spec), dict(spec.backend_settings))
            venv.install(asked, provided)
            venv.asked_for = asking
        return replace(spec, requirements={n: d.identity for n, d in venv.distributions().items()})

    def make_metadata(self, spec: BuildSpec) -> Path:
        """Return the project's METADATA file. A wheel is built if there is no other way."""
        output = self.scratch / "metadata"
        with self._builder(spec) as builder:
            if folder := builder.prepare("wheel", output, dict(spec.backend_settings)):
                return Path(folder, "METADATA")
        return UnpackedWheel(self.make_wheel(spec, output)[0], output / "files").metadata_file

    def make_wheel(self, spec: BuildSpec, output: Path) -> tuple[Path, dict[str, list[str]]]:
        """Build a finished wheel into `output`. Return it, and the inputs that were reported."""
        config: ConfigSettings = dict(spec.backend_settings)
        if self._backend.partition(".")[0] == "setuptools":
            found = self._distributions().get("setuptools")
            config = heeded_settings(config, found.version if found else "", editable=spec.editable)

        def call(session: Session, folder: Path) -> str:
            with self._calling(session) as builder:
                return Path(builder.build(_kind(spec), folder, config)).name

        if not plans_itself(spec.project):
            return build_wheel(self._for_session(spec), self.request.locator, call, output)
        with open_session(self._for_session(spec), writes_in_project=False) as session:
            return output / call(session, output), session.reported()

    def _distributions(self) -> Mapping[str, Installed]:
        target = self.request.locator.target.interpreter
        return self.venv.distributions() if self.venv else installed_in(target.sys_path)

    def _for_session(self, spec: BuildSpec) -> BuildSpec:
        """Return the spec with the build's own tools in reach.

        The project's backend can import torch_ext_build, which gets the settings through variables.
        """
        if not (link := self.scratch / "backend/torch_ext_build").exists():
            link.parent.mkdir()
            link.symlink_to(Path(__file__).parents[2])
        python = self.request.locator.target.interpreter.executable
        environ = {
            **spec.environ,
            **as_variables({**self.request.config, "torch.python": str(python)}),
        }
        environ["PATH"] = prepend(self._python.parent, environ.get("PATH"))
        environ["PYTHONPATH"] = prepend(environ.get("PYTHONPATH", ""), str(link.parent))
        if spec.command:
            environ[COMMAND_VARIABLE] = json.dumps(asdict(spec.command))
        if self.venv:
            environ[OWN_ENVIRONMENT_VARIABLE] = str(self.venv.folder)
        else:  # before the target's older copies
            environ["PYTHONPATH"] = prepend(environ["PYTHONPATH"], environ[STAGE_VARIABLE])
        return replace(
            spec, environ=environ, plan=None if plans_itself(spec.project) else spec.plan
        )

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

    @contextlib.contextmanager
    def _builder(self, spec: BuildSpec) -> Iterator[build.ProjectBuilder]:
        """Yield a caller of the hooks that compile nothing."""
        spec = self._for_session(spec)
        with (
            open_session(spec, writes_in_project=spec.plan is not None) as session,
            self._calling(session) as builder,
        ):
            yield builder

    @contextlib.contextmanager
    def _calling(self, session: Session) -> Iterator[build.ProjectBuilder]:
        """Yield a `build.ProjectBuilder` that runs in the session, and raises our errors."""
        require_package("build", "1.0")  # imported late: the other commands work without it
        import build
        import pyproject_hooks

        try:
            with _warnings_as_output():
                yield build.ProjectBuilder(session.root, str(self._python), session.run)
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


def _kind(spec: BuildSpec) -> Literal["editable", "wheel"]:
    return "editable" if spec.editable else "wheel"


@contextlib.contextmanager
def _warnings_as_output() -> Iterator[None]:
    """Log the backend's warnings, which pyproject_hooks raises again in this process."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: log_output(str(message).splitlines())
        yield
