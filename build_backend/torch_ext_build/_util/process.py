"""Long subprocesses, whose output is followed and which never outlive this process."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from .errors import BuildError

# A watchdog ends the whole process group when our end of its input closes, even by SIGKILL.
_WATCHED = 'exec 3<&0 </dev/null; (read _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" 3<&-'
_SECONDS_TO_STOP = 5


def follow(
    command: Sequence[str | Path],
    on_output: Callable[[list[str]], None],
    *,
    env: Mapping[str, str],
    seconds: float,
    cwd: str | Path | None = None,
    pass_fds: Sequence[int] = (),
    stop_with_parent: bool = False,
    interval: float = 1,
) -> int:
    """Run a command and return its status. `on_output` gets new lines, or none, at intervals.

    `stop_with_parent` is for hooks: a front end that is killed leaves them running.
    """
    process = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        cwd=cwd,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    parent, deadline = os.getppid(), time.monotonic() + seconds
    with process:
        try:
            for lines in _output(process, interval):
                on_output(lines)
                if time.monotonic() > deadline:
                    raise BuildError(f"{command[0]} did not finish within {seconds / 3600:g} h.")
                if stop_with_parent and os.getppid() != parent:
                    raise SystemExit(128 + signal.SIGHUP)
        except BaseException:
            _end_group(process)
            raise
    return process.returncode


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Let a short step that must not be left half done end before Ctrl-C or SIGTERM counts."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _output(process: subprocess.Popen[bytes], interval: float) -> Iterator[list[str]]:
    """Yield lines until the process ends. A server that it started may keep the pipe open."""
    assert process.stdout is not None
    pipe, rest = process.stdout.fileno(), b""
    while True:
        has_ended = process.poll() is not None
        is_ready = bool(select.select([pipe], [], [], 0 if has_ended else interval)[0])
        data = os.read(pipe, 1 << 16) if is_ready else b""
        if has_ended and not data:
            yield [os.fsdecode(rest)] if rest else []
            return
        if is_ready and not data:
            time.sleep(0.01)  # the pipe is closed, and the process is about to end
        *lines, rest = (rest + data).split(b"\n")
        yield [os.fsdecode(line) for line in lines]


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Ask first: ninja's compilers are in groups of their own, which only ninja can end."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while _is_group_alive(process) and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)


def _is_group_alive(process: subprocess.Popen[bytes]) -> bool:
    """Whether anything still writes to the pipe, which every process of the build inherits."""
    assert process.stdout is not None
    pipe = process.stdout.fileno()
    return not select.select([pipe], [], [], 0)[0] or bool(os.read(pipe, 1 << 16))
