"""The front end (pip, uv, poetry, pdm, build) that started this process, as /proc shows it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PYTHON = re.compile(r"(python|pypy|platform-python)[\d.]*\w?")
_PIP = re.compile(r"pip-?[\d.]*(\.pyz)?|__pip-runner__\.py")


@dataclass(frozen=True)
class Frontend:
    """A process's command line, environment and working folder."""

    argv: tuple[str, ...]
    environ: Mapping[str, str]
    cwd: Path

    @property
    def launcher(self) -> tuple[str, ...]:
        """The leading words of argv that name the program, such as `python -I -m pip` or `uv`."""
        if self.argv and _PYTHON.fullmatch(Path(self.argv[0]).name):
            for index, word in enumerate(self.argv[1:], 1):
                is_value = self.argv[index - 1] in ("-W", "-X")
                if not is_value and re.match(r"[^-]|-[A-VYZa-z]*m.", word):
                    return self.argv[: index + 1]
        return self.argv[:1]

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.argv[len(self.launcher) :]

    @property
    def program(self) -> str:
        """The name of the executable, script or module that runs."""
        path = Path(re.sub(r"^-\w*?m", "", self.launcher[-1]) if self.argv else "")
        return path.parent.name if path.name == "__main__.py" else path.name

    @property
    def is_uv(self) -> bool:
        return self.program in ("uv", "uvx")

    @property
    def is_pip(self) -> bool:
        return _PIP.fullmatch(self.program) is not None

    @property
    def interpreter(self) -> Path | None:
        """The Python that runs the front end. /proc/PID/exe would lose its venv."""
        if self.argv and _PYTHON.fullmatch(Path(self.argv[0]).name):
            return self.which(self.argv[0])
        return None

    def which(self, program: str) -> Path | None:
        if "/" in program:
            return Path(os.path.abspath(self.cwd / program))
        folders = self.environ.get("PATH", "").split(os.pathsep)
        found = shutil.which(program, path=os.pathsep.join(str(self.cwd / f) for f in folders))
        return Path(found) if found else None

    def run(self, *arguments: str | Path, seconds: float = 60) -> tuple[str, str] | None:
        """Run the program again with other arguments. Return stdout and stderr, if it succeeds.

        It gets the user's own folder and variables, so that it reads the same configuration.
        """
        # The working directory already reflects these, and they may be relative.
        environ = {k: v for k, v in self.environ.items() if not k.startswith("UV_WORKING_DIR")}
        try:
            done = subprocess.run(
                [*self.launcher, *arguments],
                cwd=self.cwd,
                env=environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
                check=True,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        return os.fsdecode(done.stdout), os.fsdecode(done.stderr)


def option_values(words: Sequence[str], *names: str) -> Iterator[str]:
    """Yield the values of an option, given as `--long X`, `--long=X`, `-s X` or `-sX`."""
    for index, word in enumerate(words):
        if word in names:
            yield from words[index + 1 : index + 2]
        elif word.partition("=")[0] in names:
            yield word.partition("=")[2]
        elif word[:2] in names:
            yield word[2:]


def this_process() -> Frontend:
    """Return a front end with no command line, for when torch-ext-build itself is the command."""
    return Frontend((), dict(os.environ), Path.cwd())


def parent_process() -> Frontend:
    """Return the front end that has called this hook, or `this_process()` if /proc hides it."""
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
