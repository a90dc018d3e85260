"""Short subprocesses with a deadline."""

from __future__ import annotations

import errno
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CommandResult:
    ok: bool
    output: str
    errors: str

    @property
    def error_summary(self) -> str:
        """The line that best says why the command failed."""
        lines = [line.strip() for line in self.errors.splitlines() if line.strip()]
        compiler_errors = [line for line in lines if "error:" in line or "fatal" in line]
        return compiler_errors[0] if compiler_errors else lines[-1] if lines else "no output"


def run(
    command: Sequence[str | Path], *, env: Mapping[str, str] | None = None, seconds: float = 60
) -> CommandResult:
    """Run a command and capture its output.

    A command that is missing, fails or times out gives a result that is not `ok`, and raises
    nothing.
    """
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return CommandResult(False, "", f"no answer within {seconds:g} s")
    except OSError as error:
        cause = ", as for a program of another CPU" * (error.errno == errno.ENOEXEC)
        return CommandResult(False, "", f"{error.strerror or error}{cause}")
    errors = os.fsdecode(done.stderr) or f"exit status {done.returncode}"
    return CommandResult(done.returncode == 0, os.fsdecode(done.stdout), errors)


def prepend(entry: str | Path, path: str | None) -> str:
    """Return a search path, such as PATH, with `entry` at its front."""
    return os.pathsep.join(filter(None, (str(entry), path)))
