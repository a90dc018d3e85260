"""Runs one program as a child: measures it, captures its stderr, and forwards signals to it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from .invocation import exec_compiler
from .memory import oom_kill_count, process_tree, resident_bytes
from .memory_file import open_memory_file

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
    """How a child has ended, and what it has cost."""

    def __init__(self) -> None:
        self.status = 0  # below zero for a signal
        self.messages = b""
        self.cpu_seconds = 0.0
        self.peak = 0  # bytes
        self.was_killed = False  # apparently for lack of memory
        self.was_preempted = False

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
    """Run a program to its end, and return the outcome.

    With a ledger, its memory is polled, and it is preempted if memory is about to run out. There is
    no timeout here, because the whole build has one.
    """
    outcome, kills = Outcome(), oom_kill_count()
    awaited = {signal.SIGCHLD, *(s for s in _STOPPING if signal.getsignal(s) != signal.SIG_IGN)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    with open(open_memory_file("messages"), "rb") as messages:
        if not (pid := os.fork()):
            os.dup2(messages.fileno(), 2)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if ledger:
                _raise_oom_score()
            exec_compiler(argv, environ)
        stop, tick = None, _QUICKEST_TICK if ledger else _SLOWEST_TICK
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            caught = signal.sigtimedwait(awaited, tick)
            if caught and caught.si_signo != signal.SIGCHLD:
                _signal_tree(pid, stop := caught.si_signo)
            elif ledger and not outcome.was_preempted:
                outcome.peak = max(outcome.peak, resident_bytes(pid))
                # Polling costs CPU, so it is done less often while much memory is free.
                tick = min(max(_QUICKEST_TICK, ledger.seconds_of_room()), _SLOWEST_TICK)
                if outcome.peak > _SMALL and tick == _QUICKEST_TICK and ledger.must_yield():
                    outcome.was_preempted = True
                    _signal_tree(pid, signal.SIGTERM)
        messages.seek(0)
        outcome.messages = messages.read()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if stop:
        exit_like(-stop)
    _, status, usage = ended
    outcome.status = os.waitstatus_to_exitcode(status)
    outcome.cpu_seconds = usage.ru_utime + usage.ru_stime
    outcome.peak = max(outcome.peak, usage.ru_maxrss * 1024)
    outcome.was_killed = outcome.status != 0 and (
        outcome.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        or any(sign in b"\n" + outcome.messages for sign in _OUT_OF_MEMORY)
        or oom_kill_count() > kills  # gcc may have said it in another language
    )
    return outcome


def exit_like(status: int) -> None:
    """Exit with a child's status, or die by the same signal."""
    if -status in _STOPPING:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _raise_oom_score() -> None:
    """Make the OOM killer pick the compiler, which can be retried, before the build itself."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")


def _signal_tree(pid: int, number: int) -> None:
    for member in process_tree(pid):
        with contextlib.suppress(OSError):
            os.kill(member, number)
