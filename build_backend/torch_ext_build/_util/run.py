"""Short subprocesses with a deadline."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE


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
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    seconds: float = 60,
    inherit: bool = False,
) -> CommandResult:
    """Run a command and capture its output.

    A command that is missing, fails or times out gives a result that is not `ok`, and raises
    nothing. With `inherit`, it gets the standard input and the descriptors that we were given.
    """
    with started(command, env, inherit=inherit) as finish:
        return finish(b"", seconds)


@contextlib.contextmanager
def started(
    command: Sequence[str | Path], env: Mapping[str, str] | None, *, inherit: bool = False
) -> Iterator[Callable[[bytes, float], CommandResult]]:
    """Start a command, and yield a function that gives it its input and some seconds to end."""
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=None if inherit else PIPE,
            stdout=PIPE,
            stderr=PIPE,
            close_fds=not inherit,
        )
    except OSError as error:
        cause = ", as for a program of another CPU" * (error.errno == errno.ENOEXEC)
        failure = CommandResult(False, "", f"{error.strerror or error}{cause}")
        yield lambda *_: failure
        return

    def finish(data: bytes, seconds: float) -> CommandResult:
        try:
            output, errors = map(os.fsdecode, process.communicate(data, seconds))
        except subprocess.TimeoutExpired:
            return CommandResult(False, "", f"no answer within {seconds:g} s")
        status = process.returncode
        return CommandResult(status == 0, output, errors or f"exit status {status}")

    with process:
        try:
            yield finish
        finally:
            process.kill()


def prepend(entry: str | Path, path: str | None) -> str:
    """Return a search path, such as PATH, with `entry` at its front."""
    return os.pathsep.join(filter(None, (str(entry), path)))
