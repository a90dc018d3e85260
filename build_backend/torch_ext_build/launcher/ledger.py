"""Admission control: starts a job only when there is memory for it.

The ledger is a table in /dev/shm of the jobs that wait and run. All of one user's builds under the
same memory limits share it.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterator

from . import table
from .memory import GIB, Memory, resident_bytes, start_time_of

_HEADING = "ledger 1\tpid\tbirth\tneed\tseconds\talone\truns"
_POLL_SECONDS = 0.2
_FASTEST_GROWTH = 2 * GIB  # per second, for one compiler
_STALL_SECONDS = 3600  # if no job starts or ends for this long, a waiting one starts anyway


class Ticket:
    """One job's row in the ledger: its process, its expected bytes and seconds, and its state."""

    def __init__(
        self, pid: int, start_time: str, need: int, seconds: int, alone: bool, runs: bool = False
    ) -> None:
        self.pid, self.start_time, self.need, self.seconds = pid, start_time, need, seconds
        self.alone, self.runs = alone, runs


def may_start(own: Ticket, tickets: list[Ticket], room: int, held: Callable[[int], int]) -> bool:
    """Whether a waiting job may start, with `room` bytes free.

    Jobs that must run alone come first, then the longest. No job starts unless there is also room
    for those ahead of it. `held` returns the bytes that a running job has taken so far.
    """
    running = [ticket for ticket in tickets if ticket.runs]
    queue = sorted((t for t in tickets if not t.runs), key=lambda t: (not t.alone, -t.seconds))
    ahead = queue[: queue.index(own)]
    if not (running or ahead):
        return True
    if any(ticket.alone for ticket in (own, *running, *ahead)):
        return False
    if sum(ticket.need for ticket in (own, *running, *ahead)) <= room:
        return True
    # Measuring is slow, so only the first in the queue does it.
    return not ahead and own.need + sum(max(0, t.need - held(t.pid)) for t in running) <= room


class Ledger:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        try:
            processes = os.readlink("/proc/self/ns/pid")
        except OSError:
            processes = ""
        scope = zlib.crc32(ascii([processes, sorted(memory.limits)]).encode())
        self._path = f"/dev/shm/torch-ext-build-ledger-1-{os.geteuid()}-{scope:08x}"

    @contextlib.contextmanager
    def admitted(self, need: int, seconds: int, *, alone: bool) -> Iterator[None]:
        """Wait until a job fits, and keep its memory reserved while it runs."""
        pid = os.getpid()
        try:
            self._wait(Ticket(pid, start_time_of(pid) or "", need, seconds, alone))
            yield
        finally:
            with self._tickets() as tickets:
                tickets[:] = [ticket for ticket in tickets if ticket.pid != pid]

    def seconds_of_room(self) -> float:
        """Return how long free memory would last with a compiler growing fast on every core."""
        spare = self._memory.available() - self._memory.margin
        return spare / (_FASTEST_GROWTH * len(os.sched_getaffinity(0)))

    def must_yield(self) -> bool:
        """Whether to preempt this job: memory is nearly gone, and it started last of several.

        Waiting for the OOM killer will not do: Kubernetes and Slurm then kill the whole cgroup.
        """
        if self._memory.available() > self._memory.margin:
            return False
        with self._tickets() as tickets:
            running = [ticket.pid for ticket in tickets if ticket.runs]
        return len(running) > 1 and running[-1] == os.getpid()

    def _wait(self, own: Ticket) -> None:
        seen, deadline = None, 0.0
        while True:
            with self._tickets() as tickets:
                tickets[:] = [own if ticket.pid == own.pid else ticket for ticket in tickets]
                tickets += [] if own in tickets else [own]
                if (running := [ticket.pid for ticket in tickets if ticket.runs]) != seen:
                    seen, deadline = running, time.monotonic() + _STALL_SECONDS
                room = self._memory.available() - self._memory.margin
                if may_start(own, tickets, room, resident_bytes) or time.monotonic() > deadline:
                    tickets.append(tickets.pop(tickets.index(own)))
                    own.runs = True
                    return
            time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def _tickets(self) -> Iterator[list[Ticket]]:
        """Yield the tickets of live processes, the running ones in the order of their start."""
        with table.edited(self._path, _HEADING) as rows:
            tickets = [
                Ticket(
                    int(pid), start_time, int(need), int(seconds), alone == "True", runs == "True"
                )
                for pid, start_time, need, seconds, alone, runs in rows
                if (pid + need + seconds).isdecimal() and start_time_of(int(pid)) == start_time
            ]
            yield tickets
            rows[:] = [list(map(str, vars(ticket).values())) for ticket in tickets]
