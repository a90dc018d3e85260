"""Admission control: starts a job only when there is memory for it.

A job reserves its memory by locking a range of one file, whose bytes stand for 64 MiB each. The
kernel releases the range when the job ends, however it does. All of one user's builds under the
same memory limits share the file. Its text is the memory that was free when no job was running.
"""

from __future__ import annotations

import fcntl
import os
import time

from .memory import GIB, Memory

_UNIT = 64 << 20
_TURNSTILE, _FIRST = 0, 1  # one job waits for room at a time, so that a large one gets its turn
_POLL_SECONDS = 0.1
_FASTEST_GROWTH = 2 * GIB  # per second, for one compiler
_STALL_SECONDS = 3600  # if no job starts for this long, a waiting one starts anyway


class Reservation:
    """Memory for one job, from its creation until `release`."""

    def __init__(self, memory: Memory, need: int, *, alone: bool) -> None:
        self._memory, self._start, self._units = memory, _FIRST, need // _UNIT + 1
        limits = "".join(sorted(memory.limits)).replace("/", "-")[-150:]
        path = f"/dev/shm/torch-ext-build-memory-1-{os.geteuid()}{limits}"
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            is_usable = os.fstat(self._file).st_uid == os.geteuid()
        except OSError:
            self._file, is_usable = os.open(os.devnull, os.O_RDWR), False
        began = time.time()
        while is_usable and not (self._lock(_TURNSTILE, 1) and self._reserve(need, alone=alone)):
            if time.time() > max(began, os.fstat(self._file).st_mtime) + _STALL_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
        if is_usable:
            os.utime(self._file)
            self._unlock(_TURNSTILE, 1)

    def release(self) -> None:
        os.close(self._file)

    def seconds_of_room(self) -> float:
        """Return how long free memory would last with a compiler growing fast on every core."""
        return self._room() / (_FASTEST_GROWTH * len(os.sched_getaffinity(0)))

    def must_yield(self) -> bool:
        """Whether to preempt this job: memory is nearly gone, and it is the last of several.

        Waiting for the OOM killer will not do: Kubernetes and Slurm then kill the whole cgroup.
        """
        if self._room() > 0 or self._start == _FIRST:
            return False
        is_last = self._is_free(self._start + self._units, 0)
        return is_last and not self._is_free(_FIRST, self._start - _FIRST)

    def _room(self) -> int:
        return self._memory.available() - self._memory.margin

    def _reserve(self, need: int, *, alone: bool) -> bool:
        """Take a range if there is room, or if no other job runs."""
        room = self._room()
        if self._lock(_FIRST, 0):
            try:
                os.pwrite(self._file, b"%20d" % room, 0)
            except OSError:  # /dev/shm is full
                alone = True
            if not alone:
                self._unlock(_FIRST + self._units, 0)
            return True
        budget = int(os.pread(self._file, 20, 0) or 0) // _UNIT
        for start in () if alone or need > room else range(_FIRST, budget - self._units + 2):
            if self._lock(start, self._units):
                self._start = start
                return True
        return False

    def _is_free(self, start: int, units: int) -> bool:
        is_free = self._lock(start, units)
        self._unlock(start, units)
        return is_free

    def _lock(self, start: int, units: int) -> bool:
        """Try to lock a range. With 0 units, it has no end."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, units, start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, start: int, units: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, units, start)
