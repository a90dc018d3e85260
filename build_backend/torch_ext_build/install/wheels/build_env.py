"""The isolated environment in which `torch-ext-build wheel` runs a project's backend."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.log import log
from ..._util.process import follow
from ..._util.run import run
from ...builder.output import BuildOutput
from ...probe.frontend import this_process
from ...probe.installers.pip_config import pip_defaults
from ...probe.isolation import OWN_ENVIRONMENT_VARIABLE
from ...probe.torch import installed_version
from ...spec.facts import Interpreter
from ...toolkit.pip_or_uv import install_command
from ..resolve.pip_errors import PipOutput

_INSTALL_SECONDS = 3600


class BuildEnvironment:
    """A venv of the target's Python, for build requirements. It uses the target's torch."""

    def __init__(
        self, folder: Path, target: Interpreter, torch_root: Path, provided: Collection[str]
    ) -> None:
        self._provided = {"torch", "torch-ext-build", *provided}
        self.folder, self.python = folder, folder / "bin/python"
        self._target, self._torch = target, installed_version(torch_root) or "0"
        self._installed: set[str] = set()
        self._site = make_venv(target, folder)
        self._path_file = self._site / "target.pth"

    def install(self, requirements: set[str]) -> None:
        """Install the new requirements, apart from torch and the packages that we build."""
        wanted = [
            text for text in sorted(requirements - self._installed) if self._should_install(text)
        ]
        self._installed.update(requirements)
        if wanted:
            self._install(wanted)
        self._expose_target()

    def _install(self, wanted: list[str]) -> None:
        self._unlink_nvidia_wheels()
        log(f"installing for the build: {', '.join(map(_without_url, wanted))}")
        self._path_file.unlink(missing_ok=True)  # or the target's copies would satisfy them
        record = write_fake_torch(self._site, self._torch)
        environ = {**os.environ, "PYTHONPATH": "", "PIP_USER": "0", "TMPDIR": str(self.folder)}
        defaults = pip_defaults(this_process(), "install", self.folder, isolated=False)
        if constraints := defaults.get("--build-constraint") or defaults.get("--constraint"):
            environ["PIP_CONSTRAINT"] = constraints
        self._run([*install_command(self.python, this_process(), environ), *wanted], environ)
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

    def _should_install(self, text: str) -> bool:
        """Whether to install a requirement: not torch, nor a package that we build for it."""
        requirement = parse_requirement(text)
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate()
        if name == "torch" and applies and not requirement.specifier.contains(self._torch, True):
            log(f"the project asks to be built with {text}, but the target has torch {self._torch}")
        return name not in self._provided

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


def make_venv(python: Interpreter, folder: Path) -> Path:
    """Make an empty venv, and return its site-packages."""
    result = run([python.executable, "-m", "venv", "--without-pip", folder])
    if not result.ok:
        raise BuildError(f"cannot make a venv in {folder}: {result.error_summary}")
    return next(folder.glob("lib/*/site-packages"))


def write_fake_torch(site: Path, version: str) -> Path:
    """Write a dist-info for torch with no files, so that no installer fetches one. Return it."""
    record = site / f"torch-{version}.dist-info"
    record.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    (record / "METADATA").write_text(metadata, encoding="utf-8")
    (record / "RECORD").write_text(f"{record.name}/METADATA,,\n{record.name}/RECORD,,\n")
    return record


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
