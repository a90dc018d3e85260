"""Turns native rows into what Channel.pending() and history() return."""

import json
from typing import Any

from .._native.extension import _C

Record = dict[str, Any]

_COLUMNS = json.loads(_C.RECORD_COLUMNS)
_TIMES = ("started", "wait_began", "finished")


def parse_records(rows: str) -> list[Record]:
    records = [dict(zip(_COLUMNS, row, strict=True)) for row in json.loads(rows)]
    for record in records:
        record.update({name: record[name] / 1e9 for name in _TIMES if record[name] is not None})
    return records
