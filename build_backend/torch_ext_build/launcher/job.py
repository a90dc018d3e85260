"""Runs one compile or link when enough memory is free, and retries it if memory runs out."""

from __future__ import annotations

import os

from . import journal, process
from .admission import Reservation
from .command import Command
from .costs import Costs, name_of
from .invocation import Invocation
from .memory import GIB, Memory, gibibytes

_DISTRIBUTORS = ("distcc", "icecc")
_CLIENT_BYTES = GIB // 8


class Job:
    def __init__(self, call: Invocation, kind: str, name: str | None = None) -> None:
        """`kind` is "cuda", "torch", "header" or "other", for estimating the cost."""
        self._call, self._kind = call, kind
        command = call.command
        self.name = name or name_of(command.output if command.links else command.sources[0])

    def run(self) -> process.Outcome:
        """Wait for memory, run the command, and record what it has cost.

        A job that was preempted is queued again with a larger estimate. After a second preemption,
        or if the kernel has killed it, it runs once more alone and with one thread.
        """
        call, costs, memory = self._call, Costs(), Memory()
        threads, peak = threads_of(call.command), costs.expected(self.name, self._kind)[0]
        need = _CLIENT_BYTES if is_distributed(call) else peak * threads * 11 // 10
        attempt, alone = 0, False
        _raise_oom_score()
        while True:
            reservation, room = Reservation(memory, need, alone=alone), memory.available()
            outcome = process.run(call.argv(), call.environ, reservation)
            reservation.release()
            if alone or not (outcome.status and (outcome.was_preempted or outcome.was_killed)):
                break
            attempt, need = attempt + 1, max(need, outcome.peak * 3 // 2)
            if alone := attempt > 1 or not outcome.was_preempted:
                journal.record("notice", f"{self.name} ran out of memory: trying it again alone")
                call, threads = call.changed(call.command.thread_options), 1
        if outcome.was_killed:
            known = costs.measured(self.name, self._kind)
            outcome.messages = self._out_of_memory_error(outcome, room, known) + outcome.messages
        elif not outcome.status and is_local(call):
            costs.store(self.name, self._kind, outcome.peak // threads, outcome.cpu_seconds)
        return outcome

    def report(self, how: str, outcome: process.Outcome) -> None:
        """Record a successful job for the build's summary. The PID keeps equal entries distinct."""
        if not outcome.status:
            cost = f"{outcome.cpu_seconds:.1f} {outcome.peak}"
            journal.record("job", f"{os.getpid()} {how} {cost} {self.name}")

    def _out_of_memory_error(
        self, outcome: process.Outcome, room: int, known: tuple[int, int] | None
    ) -> bytes:
        """Return the error for a job that has run out of memory even when alone."""
        needs = f"it had taken {gibibytes(outcome.peak)} when it was stopped, so it needs more"
        if known and known[0] > outcome.peak:
            needs = f"it needed {gibibytes(known[0])} when it was last built"
        return os.fsencode(
            f"{self.name}: error: out of memory, even as the only job: {needs}, and "
            f"{gibibytes(room)} were free. Give the build more memory, or some swap.\n"
        )


def is_distributed(call: Invocation) -> bool:
    """Whether distcc or icecc may compile it elsewhere. They run nvcc and links locally."""
    is_sent = not (call.command.compiles_cuda or call.command.links)
    return is_sent and any(os.path.basename(word) in _DISTRIBUTORS for word in call.program)


def is_local(call: Invocation) -> bool:
    """Whether the compiler runs as our child, and not under a server. Only then is it measured."""
    return not (is_distributed(call) or os.path.basename(call.program[0]) == "sccache")


def threads_of(command: Command) -> int:
    """Return how many compilers nvcc runs at once: at most one for each architecture."""
    if not command.compiles_cuda:
        return 1
    asked = [option.value.removeprefix("-t") for option in command.thread_options][-1:]
    count = int(asked[0]) if asked and asked[0].isdecimal() else 1
    return max(1, min(count or len(os.sched_getaffinity(0)), len(command.find("-gencode"))))


def _raise_oom_score() -> None:
    """Make the OOM killer pick the compiler, which can be retried, before the build itself."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    except OSError:
        pass
