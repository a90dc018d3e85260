"""The interface of an installer. Its defaults describe a front end that only builds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from ..._util.errors import pip_install
from ..frontend import Frontend
from ..isolation import is_build_environment
from ..pins import Pin, Pins
from .arguments import Arguments, Grammar
from .requirements import Requirements

DRY_RUN_SECONDS = 1800  # an older pip downloads each wheel to read its metadata


@dataclass(frozen=True)
class Candidate:
    """An interpreter that may be the target."""

    python: Path
    reason: str
    # The wheel is sure to go here, so no other candidate is tried even if this one has no torch.
    certain: bool = False


class DryRunError(Exception):
    """The installer's dry run failed, or its output could not be read."""


class Installer:
    """One running command of a front end. A subclass overrides what its installer does."""

    name = ""  # empty for a front end that only builds
    grammar = Grammar("")

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend

    @cached_property
    def arguments(self) -> Arguments:
        return self.grammar.parse(self.frontend.arguments)

    @property
    def command(self) -> str:
        return next(iter(self.arguments.words), "")

    def candidates(self, prefix: Path) -> Iterator[Candidate]:
        """Yield the interpreters that may be the target of a build in the venv at `prefix`."""
        for python in (_creator_of(prefix), self.frontend.interpreter):
            if python is not None:
                reason = "the interpreter that made the build environment"
                yield Candidate(python, reason, certain=bool(self.name))

    def activated(self, *, certain: bool) -> Iterator[Candidate]:
        """Yield the interpreters of the activated venv and conda environment."""
        environ = self.frontend.environ
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            folder = environ.get(variable)
            # uv prefers a .venv to conda's base environment.
            base = variable == "CONDA_PREFIX" and environ.get("CONDA_DEFAULT_ENV") == "base"
            if folder and not is_build_environment(folder) and not (certain and base):
                reason = f"the activated environment, {variable}"
                yield Candidate(self.frontend.cwd / folder / "bin" / "python", reason, certain)

    @property
    def installs(self) -> bool:
        """Whether the command resolves requirements against an environment, and changes it."""
        return False

    @property
    def with_dependencies(self) -> bool:
        """Whether the command also installs dependencies."""
        return False

    @property
    def syncs(self) -> bool:
        """Whether the command makes the whole environment match its requirements."""
        return False

    @cached_property
    def pins(self) -> Pins:
        """What the command, its files and its configuration say about torch."""
        return Pins()

    @cached_property
    def requirements(self) -> Requirements:
        """The requirements on the command line and in its files."""
        return Requirements(self.frontend)

    @property
    def reinstall_option(self) -> str | None:
        """The option, such as --upgrade, that may replace even a torch that fits, if any."""
        return None

    def dry_run(self, requirements: Sequence[str], with_dependencies: bool) -> Version | None:
        """Return the torch that the command would install for these requirements, if any."""
        raise DryRunError

    def build_requirement(self, pin: Pin, python: Path) -> str:
        """Return the requirement that brings this torch into the build environment."""
        return pin.requirement

    def install_command(self, python: Path, *arguments: str) -> str:
        """Return the command to suggest for installing packages into `python`."""
        return pip_install(*arguments, python=python)


def python_at(path: Path) -> Path:
    return path / "bin" / "python" if os.path.isdir(path) else path


def nearest(start: Path, *names: str) -> Path | None:
    """Return the first file of one of these names in a folder or above it."""
    folder = Path(os.path.abspath(start))
    paths = (parent / name for parent in (folder, *folder.parents) for name in names)
    return next(filter(os.path.isfile, paths), None)


def is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "t", "yes", "y", "on")


def _creator_of(prefix: Path) -> Path | None:
    """Return the interpreter that made the venv at `prefix`, from its pyvenv.cfg."""
    try:
        config = os.fsdecode((prefix / "pyvenv.cfg").read_bytes())
    except OSError:
        return None
    match = re.search(r"^command = (.+?) -m venv ", config, re.MULTILINE)
    return Path(match[1]) if match else None
