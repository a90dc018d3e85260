"""The arguments of connect(), checked."""

import operator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from . import _C

TRANSPORTS = ("shm", "rdma", "distributed")
DEFAULT_TIMEOUT = 600
DEFAULT_POOL_BYTES = 256 << 20
DEFAULT_BACKLOG_BYTES = 4 << 30
_PAGE = 4096


def whole_number(name: str, value: Any, lowest: int = 0, highest: int = 2**63 - 1) -> int:
    """Accepts numpy's integers, and floats such as 1e9."""
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        limits = f"{lowest} or more" if highest == 2**63 - 1 else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number


@dataclass(frozen=True)
class Options:
    rank: int
    peer: int
    name: str
    transport: str
    timeout: float
    pool_bytes: int
    backlog_bytes: int
    verify: bool
    ip: str | None  # Our address for other hosts, instead of choosing one.
    in_background: bool  # The caller does not wait for the handshake at all.

    @classmethod
    def checked(
        cls,
        rank: int,
        peer: int,
        *,
        name: str = "default",
        transport: str = "auto",
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        backlog_bytes: int = DEFAULT_BACKLOG_BYTES,
        verify: bool = False,
        ip: str | None = None,
        in_background: bool = False,
    ) -> "Options":
        rank, peer = whole_number("rank", rank), whole_number("peer", peer)
        if rank == peer:
            raise ValueError(f"rank {rank} cannot connect to itself: peer must be another rank")
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if transport not in ("auto", *TRANSPORTS):
            raise ValueError(f"transport must be auto, {', '.join(TRANSPORTS)}, not {transport!r}")
        seconds = _C.to_seconds(timeout, DEFAULT_TIMEOUT)
        if seconds == 0:
            raise ValueError("timeout must be more than 0 seconds")
        pool_bytes = whole_number("pool_bytes", pool_bytes, 1, _C.MAX_POOL_BYTES)
        return cls(
            rank,
            peer,
            name,
            transport,
            seconds,
            -(-pool_bytes // _PAGE) * _PAGE,
            whole_number("backlog_bytes", backlog_bytes),
            bool(verify),
            ip,
            in_background,
        )

    def describe(self) -> str:
        return f"rank {self.rank}, connecting to rank {self.peer} under the name {self.name!r}"
