"""Runs one program as a child: measures it, keeps its messages, and passes signals on."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from .invocation import become
from .memory import family, held_by, kills_so_far

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .ledger import Ledger

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_QUICKEST_TICK, _SLOWEST_TICK = 0.1, 1.0
_SMALL = 32 << 20  # stopping a job of this size would free nothing
# What gcc, clang, nvcc and the shell say when memory has run out.
_OUT_OF_MEMORY = (
    *(b"Killed signal terminated program", b"error: Killed", b"execute command: Killed"),
    *(b"died due to signal 9", b"terminated with signal 9", b"\nKilled\n"),
    *(b"virtual memory exhausted", b"out of memory allocating", b"LLVM ERROR: out of memory"),
)


class Outcome:
    def __init__(self) -> None:
        self.status = 0  # below zero for a signal
        self.messages = b""
        self.cpu_seconds = 0.0
        self.peak = 0  # bytes
        self.was_killed = False  # by all signs, for memory
        self.gave_way = False

    def show(self) -> int:
        """Print the program's messages, and return its status."""
        sys.stderr.buffer.write(self.messages)
        sys.stderr.flush()
        return self.status


def run(
    argv: list[str],
    environ: dict[str, str] | None = None,
    ledger: Ledger | None = None,
) -> Outcome:
    """Run a program to its end, or until the ledger needs its memory. The build has a deadline."""
    outcome, kills = Outcome(), kills_so_far()
    awaited = {signal.SIGCHLD, *(s for s in _STOPPING if signal.getsignal(s) != signal.SIG_IGN)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    with open(os.memfd_create("messages"), "rb") as messages:
        if not (pid := os.fork()):
            os.dup2(messages.fileno(), 2)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if ledger:
                _volunteer_for_the_kill()
            become(argv, environ)
        stop, tick = None, _QUICKEST_TICK if ledger else _SLOWEST_TICK
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            caught = signal.sigtimedwait(awaited, tick)
            if caught and caught.si_signo != signal.SIGCHLD:
                _send(pid, stop := caught.si_signo)
            elif ledger and not outcome.gave_way:
                outcome.peak = max(outcome.peak, held_by(pid))
                # Looking costs CPU, so it is done less often while much memory is free.
                tick = min(max(_QUICKEST_TICK, ledger.seconds_of_room()), _SLOWEST_TICK)
                if outcome.peak > _SMALL and tick == _QUICKEST_TICK and ledger.must_give_way():
                    outcome.gave_way = True
                    _send(pid, signal.SIGTERM)
        messages.seek(0)
        outcome.messages = messages.read()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if stop:
        end_like(-stop)
    _, status, usage = ended
    outcome.status = os.waitstatus_to_exitcode(status)
    outcome.cpu_seconds = usage.ru_utime + usage.ru_stime
    outcome.peak = max(outcome.peak, usage.ru_maxrss * 1024)
    outcome.was_killed = outcome.status != 0 and (
        outcome.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        or any(sign in b"\n" + outcome.messages for sign in _OUT_OF_MEMORY)
        or kills_so_far() > kills  # gcc may have said it in another language
    )
    return outcome


def end_like(status: int) -> None:
    """End this process as a child has ended."""
    if -status in _STOPPING:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _volunteer_for_the_kill() -> None:
    """Make the kernel kill the compiler, which can be run again, before the build itself."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")


def _send(pid: int, number: int) -> None:
    for member in family(pid):
        with contextlib.suppress(OSError):
            os.kill(member, number)
