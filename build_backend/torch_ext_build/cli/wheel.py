"""`torch-ext-build wheel`: a front end that builds an unmodified project with its own backend."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from .._util.errors import BuildError, pip_install
from .._util.files import scratch_folder
from ..builders.setup_py import build_folder, build_tools
from ..config import ConfigSettings
from ..config.settings import as_variables, backend_settings, given_settings
from ..discover.isolation import OWN_ENVIRONMENT_VARIABLE
from ..model.plan import Plan
from ..model.stamp import WheelCommand
from ..pipeline.build import build_wheel
from ..pipeline.request import COMMAND_VARIABLE, Request
from ..pipeline.session import Session, open_session
from ..toolkit.launcher import prepend
from .build_env import BuildEnvironment, parse_requirement
from .sdist import unpack_sdist

try:
    import build
    import pyproject_hooks
except ImportError as error:  # the other commands work without them
    _MISSING = error.name
else:
    _MISSING = None

_OWN_BACKENDS = ("torch_ext_build", "torch_ext_build.setuptools")
_OWN_NEEDS = ("packaging>=23.2", "tomli; python_version < '3.11'")
# The settings that a rebuild should repeat. Others name the builder's folders or its size.
_REPEATED = ("cuda", "archs", "min-arch", "allow-cuda-mismatch", "audit", "fetch-toolkit")


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("wheel", help="build an unmodified folder or sdist")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a project's folder or sdist")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("dist"), metavar="DIR", help="default: dist"
    )
    parser.add_argument(
        "--no-isolation", action="store_true", help="use the build tools that the target has"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if _MISSING:
        raise BuildError(f"{_MISSING} is not installed. Run: {pip_install('build')}")
    source, config = arguments.source, arguments.config
    with scratch_folder() as scratch:
        root = source.resolve() if source.is_dir() else unpack_sdist(source, scratch / "source")
        if not any((root / name).is_file() for name in ("pyproject.toml", "setup.py")):
            raise BuildError(
                f"{source} has no setup.py and no pyproject.toml. "
                "Name the source folder or the sdist of a torch extension."
            )
        request = replace(
            Request.from_command(config, root),
            isolated=not arguments.no_isolation,
            command=_as_command(source, config, isolated=not arguments.no_isolation),
            temporary_folders=(scratch,),
        )
        target, torch_root = request.locator.locate_torch()
        python = target.interpreter
        venv = BuildEnvironment(scratch / "env", python, torch_root) if request.isolated else None
        config = {**config, "torch.python": str(python.executable)}
        front_end = _FrontEnd(request, config, venv, venv.python if venv else python.executable)
        print(arguments.output / front_end.make_wheel(arguments.output.absolute()))
    return 0


def _as_command(source: Path, config: ConfigSettings, *, isolated: bool) -> WheelCommand:
    given = given_settings(config)
    name = "." if source.is_dir() else source.name
    settings = {key: given[key] for key in _REPEATED if key in given}
    return WheelCommand(name, settings, [] if isolated else ["--no-isolation"])


@dataclass(frozen=True)
class _FrontEnd:
    request: Request
    config: ConfigSettings
    venv: BuildEnvironment | None
    python: Path

    @property
    def _backend(self) -> str:
        return str(self.request.project.table("build-system").get("build-backend", "setuptools"))

    def make_wheel(self, output: Path) -> str:
        is_own = self._backend in _OWN_BACKENDS
        if self.venv:
            self._install_requirements(self.venv, is_own=is_own)
        if is_own:  # it plans and finishes by itself
            with self._session(None) as session, self._builder(session) as builder:
                return Path(builder.build("wheel", output, self.config)).name
        return build_wheel(self.request, self._call_backend, output, scripts=self.python.parent)

    def _call_backend(self, session: Session, _plan: Plan, staging: Path) -> str:
        with (
            build_folder(session.root, session.build_key, session.scratch) as variables,
            self._builder(session) as builder,
        ):
            session.environ |= variables
            return Path(builder.build("wheel", staging, backend_settings(self.config))).name

    def _install_requirements(self, venv: BuildEnvironment, *, is_own: bool) -> None:
        def ask_backend(plan: Plan | None) -> set[str]:
            config = self.config if is_own else backend_settings(self.config)
            with self._session(plan) as session, self._builder(session) as builder:
                return builder.get_requires_for_build("wheel", config)

        with self._session(None) as session, self._builder(session) as builder:
            declared = builder.build_system_requires
        venv.install({*declared, *self._tools_beside(declared)})
        venv.install(ask_backend(None) if is_own else self.request.with_plan(ask_backend))

    def _tools_beside(self, declared: set[str]) -> list[str]:
        """Return what the build needs and the project does not declare. Its own versions win."""
        specifiers = {
            canonicalize_name(r.name): r.specifier for r in map(parse_requirement, declared)
        }
        tools = []
        if self._backend in _OWN_BACKENDS or "torch-ext-build" in specifiers:
            tools += [*_OWN_NEEDS, "scikit-build-core>=1.1"]
        if "setuptools" in self._backend or (self.request.project.root / "setup.py").is_file():
            setuptools, *others = build_tools(self.request.project.root)
            own = specifiers.get(canonicalize_name("setuptools"))
            is_open = own is None or own.contains("81")  # which any request of ours allows
            tools += [*others, "wheel", *([setuptools] if is_open else [])]
        return tools

    def _session(self, plan: Plan | None) -> contextlib.AbstractContextManager[Session]:
        scripts = self.python.parent
        return open_session(self.request, plan, writes_in_project=plan is not None, scripts=scripts)

    @contextlib.contextmanager
    def _builder(self, session: Session) -> Iterator[build.ProjectBuilder]:
        """Yield the project's backend. It can import ours, which then gets the settings."""
        (session.scratch / "backend").mkdir()
        (session.scratch / "backend/torch_ext_build").symlink_to(Path(__file__).parents[1])
        environ = session.environ
        environ["PYTHONPATH"] = prepend(
            environ.get("PYTHONPATH", ""), str(session.scratch / "backend")
        )
        environ |= as_variables(self.config)
        if command := self.request.command:
            environ[COMMAND_VARIABLE] = json.dumps(asdict(command))
        if self.venv:
            environ[OWN_ENVIRONMENT_VARIABLE] = str(self.venv.folder)
        try:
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
