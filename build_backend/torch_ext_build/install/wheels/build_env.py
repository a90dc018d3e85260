"""The isolated environment in which `torch-ext-build wheel` runs a project's backend."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.log import log
from ..._util.process import follow
from ...builder.output import BuildOutput
from ...probe.frontend import Frontend
from ...probe.installers.pip_config import install_defaults
from ...probe.isolation import OWN_ENVIRONMENT_VARIABLE
from ...probe.torch import installed_version
from ...spec.facts import Interpreter
from ...spec.pyproject import marker_holds
from ...toolkit.pip_or_uv import install_command
from ..resolve.pip import make_venv, pip_command, write_placeholder
from ..resolve.pip_errors import PipOutput
from ..sources.indexes import Routes
from ..sources.installed import Installed, installed_in
from ..sources.overrides import Overrides

_INSTALL_SECONDS = 3600


class BuildEnvironment:
    """A venv of the target's Python, for build requirements. It uses the target's torch."""

    def __init__(
        self,
        folder: Path,
        target: Interpreter,
        torch_root: Path,
        frontend: Frontend,
        routes: Routes,
    ) -> None:
        self._frontend, self._routes = frontend, routes
        self.asked_for: object = None  # the spec under which the backend has named its requirements
        self.folder, self.python = folder, folder / "bin/python"
        self._target, self._torch = target, installed_version(torch_root) or "0"
        self._installed: set[str] = set()
        self._site = make_venv(target, folder)
        self._path_file = self._site / "target.pth"

    def distributions(self) -> dict[str, Installed]:
        return installed_in([self._site])

    def install(self, requirements: set[str], provided: Collection[str]) -> None:
        """Install the new requirements, except torch and the `provided` ones, which we build."""
        wanted = [
            text
            for text in sorted(requirements - self._installed)
            if self._should_install(text, provided)
        ]
        self._installed.update(requirements)
        if wanted:
            self._install(wanted)
        self._expose_target()

    def _install(self, wanted: list[str]) -> None:
        self._unlink_nvidia_wheels()
        log(f"installing for the build: {', '.join(map(_without_url, wanted))}")
        self._path_file.unlink(missing_ok=True)  # or the target's copies would satisfy them
        record = write_placeholder(self._site, "torch", self._torch)
        environ = {
            **self._frontend.environ,
            "PYTHONPATH": "",
            "PIP_USER": "0",
            "TMPDIR": str(self.folder),
        }
        defaults = install_defaults(environ, self.folder)
        if constraints := defaults.get("--build-constraint") or defaults.get("--constraint"):
            environ["PIP_CONSTRAINT"] = constraints
        if self._routes == Routes():
            command = install_command(self.python, self._frontend, environ)
        else:
            command = [*pip_command(self.folder, self._routes, Overrides()), "install"]
        self._run([*command, *wanted], environ)
        shutil.rmtree(record, ignore_errors=True)

    def _expose_target(self) -> None:
        """Put the target's packages on the path of a Python started with -I or no variables.

        Other Pythons get them through sitecustomize. NVIDIA's wheels are also linked in, for
        projects that look for cuDNN and NCCL in the running Python's own site-packages.
        """
        folders = list(map(str, self._target.sys_path))
        has_ours = (
            f"{OWN_ENVIRONMENT_VARIABLE!r} in os.environ and not sys.flags.ignore_environment"
        )
        line = f"import os, sys; {has_ours} or sys.path.extend({folders!a})\n"
        self._path_file.write_text(line, encoding="ascii")
        own = self._site / "nvidia"
        for part in (part for folder in self._target.sys_path for part in folder.glob("nvidia/*/")):
            own.mkdir(exist_ok=True)
            if not (own / part.name).exists():
                (own / part.name).symlink_to(part)

    def _unlink_nvidia_wheels(self) -> None:
        """Remove the links to NVIDIA's wheels, or the installer could write into the target."""
        for part in filter(Path.is_symlink, self._site.glob("nvidia/*")):
            part.unlink()

    def _should_install(self, text: str, provided: Collection[str]) -> bool:
        """Whether to install a requirement: not torch, nor a package that we build for it."""
        requirement = parse_requirement(text)
        name = canonicalize_name(requirement.name)
        applies = marker_holds(str(requirement.marker or ""))
        if name == "torch" and applies and not requirement.specifier.contains(self._torch, True):
            log(f"the project asks to be built with {text}, but the target has torch {self._torch}")
        return name not in ("torch", "torch-ext-build", *provided)

    def _run(self, command: list[str], environ: Mapping[str, str]) -> None:
        output, pip_output = BuildOutput(self.folder), PipOutput([], {})

        def on_output(lines: list[str]) -> None:
            output.follow(lines)
            pip_output.follow(lines)

        if follow(command, on_output, env=environ, seconds=_INSTALL_SECONDS):
            error = pip_output.error()
            cause = error if error.is_conflict else output.first_error
            lines = [f"installing the build requirements failed: {cause}"]
            if files := environ.get("PIP_CONSTRAINT"):
                lines += [f"The constraints in {files} apply. PIP_BUILD_CONSTRAINT names others."]
            lines += ["With --no-isolation the target's own are used, and no index is needed."]
            raise BuildError("\n  ".join(lines))


def parse_requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise BuildError(
            f"{text!r} is not a valid build requirement. Correct it in pyproject.toml."
        ) from None


def _without_url(text: str) -> str:
    """Return a requirement without its URL, which may hold a password."""
    return text.partition("@")[0].strip()
