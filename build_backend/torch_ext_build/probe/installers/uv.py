"""uv: how it chooses an environment, and the torch that its project commands install."""

from __future__ import annotations

import os
import shlex
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ..isolation import is_isolated
from ..pins import Pins
from .base import Candidate, Installer, is_true, nearest, python_at
from .uv_lock import uv_lock_pins
from .uv_options import GRAMMAR

_SYNCING_COMMANDS = ("sync", "run", "add", "remove", "version", "check")
_PROJECT_COMMANDS = ("lock", "export", "tree", "audit", *_SYNCING_COMMANDS)


class Uv(Installer):
    name = "uv"
    grammar = GRAMMAR

    @property
    def project_folder(self) -> Path:
        """Where uv starts to look for the project. Its working directory reflects --directory."""
        named = self.arguments.value("--project") or self.frontend.environ.get("UV_PROJECT", "")
        return Path(os.path.abspath(self.frontend.cwd / named))

    @cached_property
    def pins(self) -> Pins:
        skipped = self.arguments.has("--no-sync", "--no-project", "--script", "--dry-run") or (
            "torch" in self.arguments.values("--no-install-package")
        )
        lock = nearest(self.project_folder, "uv.lock")
        # Before a build without isolation, uv installs the locked torch by itself.
        if skipped or not lock or self.command not in _SYNCING_COMMANDS or not is_isolated():
            return Pins()
        return Pins(locked=uv_lock_pins(lock, self.frontend, self.arguments))

    def install_command(self, python: Path, *arguments: str) -> str:
        return shlex.join(["uv", "pip", "install", "--python", str(python), *arguments])

    def candidates(self, prefix: Path) -> Iterator[Candidate]:
        """Yield interpreters in uv's own order."""
        if self.command in _PROJECT_COMMANDS and not self.arguments.has("--active"):
            name = self.frontend.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
            yield from _venvs_above(self.project_folder, name, "the uv project's environment", True)
        elif self.command in ("pip", "build", *_PROJECT_COMMANDS):
            yield from self._discovered(certain=self.command != "build")

    def _discovered(self, *, certain: bool) -> Iterator[Candidate]:
        """Yield the interpreters that `uv pip` would consider, in its order."""
        cwd, environ = self.frontend.cwd, self.frontend.environ
        if request := self.arguments.value("--python") or environ.get("UV_PYTHON"):
            python = cwd / request if os.path.isdir(cwd / request) else self.frontend.which(request)
            # A version, such as 3.12 or python3.12, selects among the environments below.
            if python and ("/" in request or python.is_dir()):
                yield Candidate(python_at(python), "named by uv's --python", certain)
        system = self.arguments.has("--system") or is_true(environ.get("UV_SYSTEM_PYTHON"))
        if not system:
            yield from self.activated(certain=certain)
            yield from _venvs_above(cwd, ".venv", "the .venv that uv uses", certain)
        for folder in environ.get("PATH", "").split(os.pathsep):
            if not (system and os.path.isfile(Path(folder).parent / "pyvenv.cfg")):
                for name in (f"python{sysconfig.get_python_version()}", "python3"):
                    yield Candidate(cwd / folder / name, "the first Python on PATH", certain=True)


def _venvs_above(start: Path, name: str, reason: str, certain: bool) -> Iterator[Candidate]:
    for folder in (start, *start.parents):
        yield Candidate(folder / name / "bin" / "python", reason, certain)
