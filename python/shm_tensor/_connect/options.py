"""The arguments of connect(), checked."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._native.extension import _C
from .._settings import (
    TRANSPORTS,
    parse_seconds,
    parse_size,
    parse_switch,
    parse_transport,
    read_variable,
)

DEFAULT_TIMEOUT = 600
DEFAULT_POOL_BYTES = 256 << 20
DEFAULT_BACKLOG_BYTES = 4 << 30
_PAGE = 4096


def whole_number(name: str, value: Any, lowest: int = 0, highest: int = 2**63 - 1) -> int:
    """Returns `value` as an int within the limits. Accepts numpy's integers and floats like 1e9."""
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        limits = f"{lowest} or more" if highest == 2**63 - 1 else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number


def _transport(value: Any) -> str:
    if value not in ("auto", *TRANSPORTS):
        raise ValueError(f"transport must be auto, {', '.join(TRANSPORTS)}, not {value!r}")
    return str(value)


def _timeout(value: Any) -> float:
    seconds = _C.to_seconds(value, DEFAULT_TIMEOUT)
    if seconds == 0:
        raise ValueError("timeout must be more than 0 seconds")
    return seconds


def _pool_bytes(value: Any) -> int:
    """Returns the size, checked and rounded up to whole pages."""
    size = whole_number("pool_bytes", value, 1, _C.MAX_POOL_BYTES)
    return (size + _PAGE - 1) // _PAGE * _PAGE


# For each setting: its default, how its variable is read, and how a value is checked.
_SETTINGS: dict[str, tuple[object, Callable[[str], object], Callable[[Any], object]]] = {
    "transport": ("auto", parse_transport, _transport),
    "timeout": (DEFAULT_TIMEOUT, parse_seconds, _timeout),
    "pool_bytes": (DEFAULT_POOL_BYTES, parse_size, _pool_bytes),
    "backlog_bytes": (DEFAULT_BACKLOG_BYTES, parse_size, partial(whole_number, "backlog_bytes")),
    "verify": (False, parse_switch, bool),
}


def resolve_settings(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns each setting, checked: from `arguments`, else its variable, else `defaults`."""
    if unknown := arguments.keys() - _SETTINGS.keys():
        raise TypeError(f"there is no option {min(unknown)!r}, only {', '.join(_SETTINGS)}")

    def resolve(name: str) -> object:
        default, parse, check = _SETTINGS[name]
        if arguments.get(name) is not None:
            return check(arguments[name])
        value = read_variable(f"SHM_TENSOR_{name.upper()}", lambda text: check(parse(text)))
        return check((defaults or {}).get(name, default)) if value is None else value

    return {name: resolve(name) for name in _SETTINGS}


@dataclass(frozen=True)
class Options:
    rank: int
    peer: int
    name: str
    label: str  # What the log calls the channel.
    ip: str | None  # Our address for other hosts, instead of choosing one.
    in_background: bool  # connect() does not wait for the handshake.
    pool_grows: bool  # The pool's pages are allocated on demand.
    peer_is_gone: Callable[[int], bool] | None = field(repr=False)  # Polled until the peer arrives.
    if_absent: str | None  # The remedy for a peer that never comes, if no call of its connects.
    transport: str
    timeout: float
    pool_bytes: int
    backlog_bytes: int
    verify: bool
    history_length: int = 256  # 0 keeps no history, to measure what one costs.

    @classmethod
    def checked(
        cls,
        rank: int,
        peer: int,
        *,
        name: str = "default",
        label: str | None = None,
        ip: str | None = None,
        in_background: bool = False,
        pool_grows: bool = False,
        peer_is_gone: Callable[[int], bool] | None = None,
        if_absent: str | None = None,
        may_be_self: bool = False,
        defaults: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Options":
        rank, peer = whole_number("rank", rank), whole_number("peer", peer)
        if rank == peer and not may_be_self:
            raise ValueError(f"rank {rank} cannot connect to itself: peer must be another rank")
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        label = label or f"channel {name!r}"
        return cls(
            rank,
            peer,
            name,
            label,
            ip,
            in_background,
            pool_grows,
            peer_is_gone,
            if_absent,
            **resolve_settings(settings, defaults),
        )

    def describe(self) -> str:
        return f"rank {self.rank}, connecting to rank {self.peer} under the name {self.name!r}"

    def why_absent(self) -> tuple[str, str]:
        """Returns the cause and the remedy for a peer that has not come to the handshake."""
        if self.if_absent is not None:
            cause = f"rank {self.peer} has not begun to send to this rank or to receive from it"
            return cause, self.if_absent
        return (
            f"rank {self.peer} has not called connect({self.rank}, name={self.name!r})",
            "Check that it gets there and uses the same store, or pass a longer timeout",
        )
