"""Runs long subprocesses, streams their output, and never lets them outlive this process."""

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
_WATCHDOG = 'exec 3<&0 </dev/null; (read _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" 3<&-'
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
    """Run a command, stream its output to `on_output`, and return its exit status.

    `on_output` is called at least every `interval` seconds, with no lines if there are none.
    `stop_with_parent` also stops the command if our own parent dies. Hooks need that, because a
    front end that is killed leaves them running.
    """
    process = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "sh", *command],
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
            for lines in _read_lines(process, interval):
                on_output(lines)
                if time.monotonic() > deadline:
                    raise BuildError(f"{command[0]} did not finish within {seconds / 60:g} min.")
                if stop_with_parent and os.getppid() != parent:
                    raise SystemExit(128 + signal.SIGHUP)
        except BaseException:
            _stop_group(process)
            raise
    return process.returncode


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Block Ctrl-C, SIGTERM and SIGHUP during a short step that must not be left half done."""
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _read_lines(process: subprocess.Popen[bytes], interval: float) -> Iterator[list[str]]:
    """Yield batches of output lines until the process ends.

    It does not wait for the pipe to close, because a server that the process started may hold it.
    """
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


def _stop_group(process: subprocess.Popen[bytes]) -> None:
    """Stop the process group with SIGTERM, and then with SIGKILL.

    SIGTERM comes first because ninja's compilers are in their own groups, which only ninja can
    stop.
    """
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while _is_group_alive(process) and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)


def _is_group_alive(process: subprocess.Popen[bytes]) -> bool:
    """Whether any process still holds the output pipe, which all of the build's inherit."""
    assert process.stdout is not None
    pipe = process.stdout.fileno()
    return not select.select([pipe], [], [], 0)[0] or bool(os.read(pipe, 1 << 16))
