"""The front end (pip, uv, build) that started this process, as /proc shows it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PIP = re.compile(r"(-m)?pip[\d.]*(\.pyz)?|__pip-runner__\.py")
_UV_PROJECT_COMMANDS = ("sync", "run", "add", "remove")
_UV_COMMANDS = ("pip", "build", "tool", *_UV_PROJECT_COMMANDS)


@dataclass(frozen=True)
class Frontend:
    argv: tuple[str, ...]
    environ: Mapping[str, str]
    cwd: Path

    @property
    def is_uv(self) -> bool:
        return bool(self.argv) and Path(self.argv[0]).name in ("uv", "uvx")

    @property
    def is_pip(self) -> bool:
        return not self.is_uv and any(_PIP.fullmatch(Path(word).name) for word in self.argv[:5])

    @property
    def uv_command(self) -> str | None:
        commands = (word for word in self.argv[1:] if word in _UV_COMMANDS)
        return next(commands, None) if self.is_uv else None

    @property
    def uv_project(self) -> Path | None:
        """Where uv starts to look for the project, if the command is one that syncs a project."""
        if self.uv_command not in _UV_PROJECT_COMMANDS:
            return None
        return self.cwd / (self.option("--project") or self.environ.get("UV_PROJECT", ""))

    @property
    def installs(self) -> bool:
        return (self.is_pip or self.uv_command == "pip") and "install" in self.argv

    @property
    def installs_dependencies(self) -> bool:
        no_deps = {"--no-deps", "--no-dependencies"} & set(self.argv)
        return self.installs and not no_deps and "PIP_NO_DEPS" not in self.environ

    @property
    def interpreter(self) -> Path | None:
        """The Python that runs the front end. /proc/PID/exe would lose its venv."""
        if self.argv and Path(self.argv[0]).name.startswith("python"):
            return self.which(self.argv[0])
        return None

    def which(self, program: str) -> Path | None:
        if "/" in program:
            return Path(os.path.abspath(self.cwd / program))
        folders = self.environ.get("PATH", "").split(os.pathsep)
        found = shutil.which(program, path=os.pathsep.join(str(self.cwd / f) for f in folders))
        return Path(found) if found else None

    def option(self, *names: str) -> str | None:
        return next(option_values(self.argv, *names), None)


def option_values(words: Sequence[str], *names: str) -> Iterator[str]:
    """Values given as `--long X`, `--long=X`, `-s X` or `-sX`."""
    for index, word in enumerate(words):
        if word in names:
            yield from words[index + 1 : index + 2]
        elif word.partition("=")[0] in names:
            yield word.partition("=")[2]
        elif word[:2] in names:
            yield word[2:]


def this_process() -> Frontend:
    return Frontend((), dict(os.environ), Path.cwd())


def parent_process() -> Frontend:
    folder = Path("/proc") / str(os.getppid())
    try:
        argv, variables = (
            os.fsdecode((folder / name).read_bytes()).rstrip("\0").split("\0")
            for name in ("cmdline", "environ")
        )
        cwd = (folder / "cwd").readlink()
    except OSError:
        return this_process()
    pairs = (variable.partition("=") for variable in variables)
    return Frontend(tuple(argv), {name: value for name, _, value in pairs}, cwd)
