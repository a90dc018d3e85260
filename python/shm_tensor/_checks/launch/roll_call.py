"""Waits until every rank has reached the store, and says meanwhile which ones have not."""

import itertools
import socket
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from ...errors import ShmTensorError, Timeout

_FIRST_REPORT_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 60.0


class RollCall:
    def __init__(self, rank: int, world_size: int, timeout: timedelta) -> None:
        self._rank = rank
        self._world_size = world_size
        self._limit = timeout.total_seconds()
        self._start = time.monotonic()
        self._next_report = min(_FIRST_REPORT_SECONDS, self._limit / 4)

    def host_store(self, host: str, port: int, use_libuv: bool) -> dist.Store:
        """Multi-tenant, so that the store torch opens next shares this server."""
        try:
            return dist.TCPStore(
                host,
                port,
                is_master=True,
                timeout=self._time_left(),
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=use_libuv,
            )
        except RuntimeError as error:
            raise ShmTensorError(
                f"rank 0 cannot open the store at {host}:{port} ({_first_line(error)}). Check that "
                "the address is this node's, that no other job has the port, and that only one "
                "process has rank 0"
            ) from error

    def join_store(self, host: str, port: int, owner: str) -> dist.Store:
        # TCPStore would retry by itself, but without a word on who is awaited.
        while True:
            try:
                socket.create_connection((host, port), min(5.0, self._limit)).close()
                return dist.TCPStore(host, port, is_master=False, timeout=self._time_left())
            except (OSError, RuntimeError) as error:
                obstacle = _first_line(error)
            if self._is_report_due():
                self._report(
                    f"{owner} has not opened the store at {host}:{port} ({obstacle}). Check that "
                    "it was started, and that this address and port reach its node"
                )
            self._pause()

    def wait_for_all(self, store: dist.Store) -> None:
        # Entries of an earlier attempt can only end the wait early, and then torch waits as usual.
        names, count = (f"shm_tensor/roll_call/{self._world_size}/{key}" for key in ("names", "n"))
        absence = "not all ranks have arrived. Look for the cause in rank 0's log"
        try:
            cast(Any, store).append(names, f"{self._rank} ")  # torch's stubs lack this method.
            store.add(count, 1)
            while True:
                is_due = self._is_report_due()
                # The list grows with the job, so only the counter is polled.
                if is_due or store.add(count, 0) >= self._world_size:
                    arrivals = Counter(map(int, store.get(names).split()))
                    if len(arrivals) == self._world_size:
                        return
                    absence = self._describe(arrivals)
                    if is_due:
                        self._report(absence, aloud=self._rank == min(arrivals))
                self._pause()
        except ShmTensorError:
            raise
        except RuntimeError as error:
            raise ShmTensorError(
                f"the store closed while rank {self._rank} was waiting: {absence}"
            ) from error

    def _describe(self, arrivals: Counter[int]) -> str:
        missing = [rank for rank in range(self._world_size) if rank not in arrivals]
        repeated = sorted(rank for rank, times in arrivals.items() if times > 1)
        return (
            f"missing {_name_ranks(missing)} in a world of {self._world_size}"
            + (f", and {_name_ranks(repeated)} arrived more than once" if repeated else "")
            + ". Check in their logs that they started and reached this call, with the same "
            "address, port and world size"
        )

    def _is_report_due(self) -> bool:
        return self._waited() >= min(self._next_report, self._limit)

    def _report(self, absence: str, aloud: bool = True) -> None:
        waited = self._waited()
        if waited >= self._limit:
            raise Timeout(f"rank {self._rank} gave up after {self._limit:g} s: {absence}")
        self._next_report = waited + min(waited, _LONGEST_SILENCE_SECONDS)
        if aloud:
            line = f"rank {self._rank} has waited {waited:.0f} of {self._limit:g} s: {absence}"
            print(f"shm-tensor: {line}", file=sys.stderr, flush=True)

    def _pause(self) -> None:
        time.sleep(min(0.01 + self._waited() / 10, 0.5))

    def _waited(self) -> float:
        return time.monotonic() - self._start

    def _time_left(self) -> timedelta:
        return timedelta(seconds=max(self._limit - self._waited(), 1))


def _name_ranks(ranks: list[int]) -> str:
    """As in "rank 3" or "ranks 1, 4-7"."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs)}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
