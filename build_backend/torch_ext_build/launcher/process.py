"""Runs one program as a child: measures it, captures its output, and forwards signals to it."""

from __future__ import annotations

import os
import select

from .memory import process_tree, resident_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import NoReturn

    from .admission import Reservation
else:
    import _signal as signal  # the same, without the slow import of enum

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_QUICKEST_TICK, _SLOWEST_TICK = 0.1, 1.0
_SMALL = 32 << 20  # stopping a job of this size would free nothing
# What gcc, clang, nvcc and the shell say when memory has run out.
_OUT_OF_MEMORY = (
    *(b"Killed signal terminated program", b"error: Killed", b"execute command: Killed"),
    *(b"died due to signal 9", b"terminated with signal 9", b"\nKilled\n"),
    *(b"virtual memory exhausted", b"out of memory allocating", b"LLVM ERROR: out of memory"),
)
_children: dict[int, int] = {}  # by PID, the signal that stops each, or 0 for the one that we got


class Outcome:
    """How a child has ended, and what it has cost."""

    def __init__(self, status: int = 0, messages: bytes = b"") -> None:
        self.status = status  # below zero for a signal
        self.output, self.messages = b"", messages
        self.cpu_seconds = 0.0
        self.peak = 0  # bytes
        self.was_preempted = False

    @property
    def was_killed(self) -> bool:
        """Whether it has failed for lack of memory, as far as it says."""
        signs = (sign in b"\n" + self.messages for sign in _OUT_OF_MEMORY if self.status)
        return self.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or any(signs)


def forward_signals() -> None:
    """Make a signal that stops this process stop its children too, and unwind the stack."""

    def stop(number: int, _frame: object) -> None:
        for pid, own in _children.items():
            _signal_tree(pid, own or number)
        raise SystemExit(128 + number)

    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class Child:
    """A running program. `descriptors` are further ones for it, by their number there."""

    def __init__(
        self,
        argv: list[str],
        environ: dict[str, str],
        descriptors: dict[int, int] | None = None,
        stop_signal: int = 0,
    ) -> None:
        pipes = os.pipe(), os.pipe()
        self._chunks: dict[int, list[bytes]] = {pipe[0]: [] for pipe in pipes}
        numbers = {1: pipes[0][1], 2: pipes[1][1], **(descriptors or {})}
        actions = [(os.POSIX_SPAWN_DUP2, old, new) for new, old in numbers.items()]
        try:
            self._pid = os.posix_spawn(
                argv[0], argv, environ, file_actions=actions, setsigdef=_IGNORED_BY_PYTHON
            )
        finally:
            for descriptor in numbers.values():
                os.close(descriptor)
        _children[self._pid] = stop_signal

    def read_byte(self, pipe: int) -> bytes:
        """Read from another pipe of its, and collect its output meanwhile, or it could block."""
        outputs = list(self._chunks)
        while pipe not in (ready := select.select([pipe, *outputs], [], [])[0]):
            self._collect(ready, outputs)
        return os.read(pipe, 1)

    def _collect(self, ready: list[int], pipes: list[int]) -> None:
        """Read the `ready` pipes, and remove from `pipes` those that have ended."""
        for pipe in ready:
            self._chunks[pipe].append(data := os.read(pipe, 1 << 20))
            if not data:
                pipes.remove(pipe)

    def wait(self, reservation: Reservation | None = None) -> Outcome:
        """Return its outcome. There is no timeout here, because the whole build has one.

        With a reservation its memory is polled, and it is preempted if memory is about to run out.
        """
        outcome, pipes, tick = Outcome(), list(self._chunks), _QUICKEST_TICK
        ended, polled = None, os.times().elapsed
        while pipes:
            ready = select.select(pipes, [], [], 0 if ended else tick)[0]
            self._collect(ready, pipes)
            if not ready and ended:
                break  # a server that it has started holds the pipes
            if not ready and (found := os.wait4(self._pid, os.WNOHANG))[0]:
                ended = found
            if reservation and not ended and os.times().elapsed - polled >= tick * 0.9:
                tick, polled = self._poll(reservation, outcome), os.times().elapsed
        _, status, usage = ended or os.wait4(self._pid, 0)
        del _children[self._pid]
        for pipe in self._chunks:
            os.close(pipe)
        outcome.output, outcome.messages = map(b"".join, self._chunks.values())
        outcome.status = os.waitstatus_to_exitcode(status)
        outcome.cpu_seconds = usage.ru_utime + usage.ru_stime
        outcome.peak = max(outcome.peak, usage.ru_maxrss * 1024)
        return outcome

    def _poll(self, reservation: Reservation, outcome: Outcome) -> float:
        """Measure it, preempt it if need be, and return the seconds until the next poll."""
        outcome.peak = max(outcome.peak, resident_bytes(self._pid))
        if outcome.peak > _SMALL and not outcome.was_preempted and reservation.must_yield():
            outcome.was_preempted = True
            _signal_tree(self._pid, signal.SIGTERM)
        # Polling costs CPU, so it is done less often while much memory is free.
        return min(max(_QUICKEST_TICK, reservation.seconds_of_room()), _SLOWEST_TICK)


def run(
    argv: list[str],
    environ: dict[str, str],
    reservation: Reservation | None = None,
    stop_signal: int = 0,
) -> Outcome:
    """Run a program to its end. One that cannot be started gives a failed outcome."""
    try:
        child = Child(argv, environ, stop_signal=stop_signal)
    except OSError as error:
        return Outcome(1, os.fsencode(f"{argv[0]}: error: cannot run it: {error.strerror}\n"))
    return child.wait(reservation)


def replace_self(argv: list[str], environ: dict[str, str]) -> NoReturn:
    """Replace this process with a program. Raises OSError."""
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, environ)


def _signal_tree(pid: int, number: int) -> None:
    for member in process_tree(pid):
        try:
            os.kill(member, number)
        except OSError:
            continue
