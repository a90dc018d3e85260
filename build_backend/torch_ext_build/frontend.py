"""The front end (pip, uv, build) that started this process, as /proc shows it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from .project import torch_requirements_among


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
        names = (Path(word).name for word in self.argv[:5])
        return not self.is_uv and any(
            re.fullmatch(r"(-m|__)?pip[-\d.].*|(-m)?pip", n) for n in names
        )

    @property
    def installs_dependencies(self) -> bool:
        no_deps = {"--no-deps", "--no-dependencies"} & set(self.argv)
        installs = (self.is_pip or self.is_uv) and "install" in self.argv
        return installs and not no_deps and "PIP_NO_DEPS" not in self.environ

    @property
    def torch_requirements(self) -> list[Requirement]:
        """What the command line itself asks of torch, as in `pip install torch==2.8.0 .`."""
        installs = (self.is_pip or self.is_uv) and "install" in self.argv
        return torch_requirements_among(self.argv) if installs else []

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

    def option(self, long: str, short: str | None = None) -> str | None:
        for word, following in zip(self.argv, (*self.argv[1:], None), strict=False):
            if word in (long, short):
                return following
            if word.startswith(f"{long}="):
                return word.partition("=")[2]
            if short and word.startswith(short):
                return word.removeprefix(short).removeprefix("=")
        return None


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
