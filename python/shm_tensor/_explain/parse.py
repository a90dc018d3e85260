"""Turns one file's bytes into a record. Every type is checked here, so no later step has to."""

import json
from collections.abc import Sequence
from itertools import repeat
from types import NoneType
from typing import Any

from .records import ChannelRecord, Operation, RankRecord

FORMAT = "shm-tensor records"
VERSION = 1

_TEXT: set[type] = {str, NoneType}
_NUMBER: set[type] = {int, NoneType}
_COLUMN_TYPES: dict[str, set[type]] = {
    **dict.fromkeys(Operation._fields, _NUMBER),
    **dict.fromkeys(("dtype", "route", "phase", "label", "error"), _TEXT),
    "direction": {str},
    "state": {str},
    "any_source": {bool},
    "backlog_full": {bool},
    "shape": {list, NoneType},
    "started": {int},
}
# These columns are converted to floats, which a larger number would overflow.
_BOUNDED = ("bytes", "started", "wait_began", "finished")
_LARGEST = 2**64


class Unreadable(Exception):
    """Says why a file is not a record."""


def parse_record(file: str, content: bytes) -> RankRecord:
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        is_cut = not content or FORMAT.encode() in content
        raise Unreadable("it is cut short or damaged" if is_cut else "it is not JSON") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Unreadable("it is not a record of shm-tensor")
    if (version := _field(data, "version", int)) != VERSION:
        raise Unreadable(
            f"it has version {version} of the format, and this shm-tensor reads version {VERSION}. "
            "Use the release that wrote it"
        )
    rank, columns = _field(data, "rank", int), _list(data, "columns", str)
    if missing := [name for name in Operation._fields if name not in columns]:
        raise Unreadable(f"it has no column {missing[0]!r}")
    return RankRecord(
        file=file,
        rank=rank,
        world_size=_field(data, "world_size", int, NoneType),
        host=_field(data, "host", str),
        pid=_field(data, "pid", int),
        started=_field(data, "started", int),
        written=_field(data, "written", int),
        reason=_field(data, "reason", str),
        stack=None if data.get("stack") is None else _list(data, "stack", str),
        channels=[_channel(one, rank, columns) for one in _list(data, "channels", dict)],
    )


def _channel(data: dict[str, Any], rank: int, columns: list[str]) -> ChannelRecord:
    return ChannelRecord(
        rank=rank,
        peer=_field(data, "peer", int),
        name=_field(data, "name", str),
        id=_field(data, "id", str, NoneType),
        state=_field(data, "state", str),
        peer_state=_field(data, "peer_state", str),
        backlog_bytes=_field(data, "backlog_bytes", int),
        backlog_limit=_field(data, "backlog_limit", int),
        pending=_operations(_list(data, "pending", list), columns),
        pending_omitted=_field(data, "pending_omitted", int),
        history=_operations(_list(data, "history", list), columns),
    )


def _field(data: dict[str, Any], key: str, *types: type) -> Any:
    value = data.get(key)
    if type(value) not in types or (type(value) is int and not 0 <= value < _LARGEST):
        raise Unreadable(f"its {key!r} is missing or invalid")
    return value


def _list(data: dict[str, Any], key: str, item_type: type) -> list[Any]:
    items: list[Any] = _field(data, key, list)
    if not set(map(type, items)) <= {item_type}:
        raise Unreadable(f"its {key!r} has an invalid item")
    return items


def _operations(rows: list[list[Any]], names: list[str]) -> list[Operation]:
    """Converts rows to Operations. It works by column, which keeps the per-row loops in C."""
    if not rows:
        return []
    if set(map(len, rows)) != {len(names)}:
        raise Unreadable("a row does not match its columns")
    table = dict(zip(names, zip(*rows, strict=True), strict=True))
    columns = [_column(name, table[name]) for name in Operation._fields]
    # Operation(*row) for each row, without a Python call.
    return list(map(tuple.__new__, repeat(Operation), zip(*columns, strict=True)))


def _column(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """Checks a column's values. Equal strings become one object, halving a large job's memory."""
    is_constant = values.count(values[0]) == len(values)
    distinct = values[:1] if is_constant else values
    types = set(map(type, distinct))
    if not types <= _COLUMN_TYPES[name]:
        raise Unreadable(f"its column {name!r} has an invalid value")
    if name in _BOUNDED and sum(map(abs, filter(None, distinct))) >= _LARGEST * len(distinct):
        raise Unreadable(f"its column {name!r} has an impossible number")
    if name == "shape":
        distinct = [None if shape is None else str(shape) for shape in distinct]
    if is_constant:
        return [distinct[0]] * len(values)
    return list(map({}.setdefault, distinct, distinct)) if str in types else distinct
