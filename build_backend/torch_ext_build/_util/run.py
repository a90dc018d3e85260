"""Short subprocesses with a deadline, and temporary environment variables."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "runtime"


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
    """Run a command. One that is missing, fails or hangs is an answer, not an exception."""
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
        return CommandResult(False, "", error.strerror or str(error))
    errors = os.fsdecode(done.stderr) or f"exit status {done.returncode}"
    return CommandResult(done.returncode == 0, os.fsdecode(done.stdout), errors)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
