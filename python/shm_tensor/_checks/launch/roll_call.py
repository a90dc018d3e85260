"""Reports which ranks are missing while torch waits for them.

Each rank signs in by appending its number to a key in the store. A thread does that, and only
watches: torch does the waiting, so no launch depends on the roll call.
"""

import atexit
import contextlib
import math
import os
import threading
import time
from collections import Counter
from typing import Any, cast

import torch.distributed as dist

from .absence import describe_absence, describe_unopened
from .place import Place
from .problems import Problem, merge, report
from .stores import CONNECT_SECONDS, open_store

_SIGN_IN_SECONDS = 1.0
_FIRST_REPORT_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 60.0
# Groups formed so far, by world size. A store may outlive a group, so each needs its own key.
groups_formed: Counter[int] = Counter()


class RollCall:
    """Watches for missing ranks during its `with` block, and after it if linger() is called."""

    def __init__(
        self, place: Place, url: str, own: dist.Store | None, limit: float, problems: list[Problem]
    ) -> None:
        self.absence: Problem | None = None  # As of the last look.
        self.rank, self.size, self.limit, self.problems = place.rank, place.size, limit, problems
        self.url, self._given = url, own
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.key = f"shm_tensor/roll_call/{self.size}/{restarts}/{groups_formed[self.size]}"
        self._store: dist.Store | None = None
        self._has_signed_in = False
        self._is_reporter = True
        self._is_lingering = False
        self._start = time.monotonic()
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        if self.size > 1:
            self._thread = threading.Thread(target=self._watch, name="shm_tensor roll", daemon=True)
            with contextlib.suppress(RuntimeError):  # The process may have no more threads.
                self._thread.start()

    def __exit__(self, *_: object) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._ended.set()
            self._thread.join(3 * CONNECT_SECONDS)
        self._store = None

    def linger(self) -> None:
        """Keeps watching until all ranks have come, the time is up or the group is destroyed."""
        self._is_lingering = True
        self._ended.clear()
        self.__enter__()
        # A thread that returned from torch after exit would abort the process.
        atexit.register(self.__exit__)

    def waited(self) -> float:
        return time.monotonic() - self._start

    def sign_in(self, store: dist.Store) -> None:
        if not self._has_signed_in:
            cast(Any, store).append(self.key, f"{self.rank} ")  # torch's stubs lack this method.
            self._has_signed_in = True
            # A rank of protocol 1 waits for every rank under these keys. Without them both sides
            # would time out, and never reach the handshake that names the two protocols.
            cast(Any, store).append(f"shm_tensor/roll_call/{self.size}/names", f"{self.rank} ")
            store.add(f"shm_tensor/roll_call/{self.size}/n", 1)

    def _watch(self) -> None:
        first_report = next_report = min(_FIRST_REPORT_SECONDS, self.limit / 4)
        pause = min(_SIGN_IN_SECONDS, self.limit / 8)
        while not self._ended.wait(pause) and (waited := self.waited()) < self.limit:
            if self._is_lingering and not dist.is_initialized():
                break
            # The list grows with the job, so it is read only once the wait is a long one.
            self._look(read_names=waited >= first_report)
            if self._is_lingering and waited >= first_report and self.absence is None:
                break
            if waited >= next_report and not self._ended.is_set():
                next_report = waited + min(waited, _LONGEST_SILENCE_SECONDS)
                self._report(waited)
            pause = max(min(waited / 4, next_report - waited, (self.limit - waited) / 2), 0.02)
        self._store = None

    def _look(self, read_names: bool) -> None:
        try:
            if self._store is None:
                store = open_store(self.url, self._given, self.size)
                self.sign_in(store)
                self._store, self.absence = store, None
            if read_names:
                arrivals = Counter(map(int, self._store.get(self.key).split()))
                stands_in_for_rank_0 = self._is_lingering and 0 not in arrivals
                self._is_reporter = self.rank == min(arrivals) or stands_in_for_rank_0
                self.absence = describe_absence(arrivals, self.size)
        except Exception as error:  # A script's own store may raise anything.
            if not self._has_signed_in and isinstance(error, OSError):
                self.absence = describe_unopened(self.url, error)
            self._store = None

    def _report(self, waited: float) -> None:
        if self.absence is not None and self._is_reporter:
            of_limit = f" of {self.limit:g}" if math.isfinite(self.limit) else ""
            verb = "has run ahead for" if self._is_lingering else "has waited"
            cause, remedy = merge([self.absence, *self.problems])
            report(f"rank {self.rank} {verb} {waited:.0f}{of_limit} s: {cause}. {remedy}")
