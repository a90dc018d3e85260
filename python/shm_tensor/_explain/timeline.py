"""Writes all ranks' operations as one trace, in the Chrome JSON format that Perfetto opens."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from .records import SECOND, RankRecord
from .run import Run
from .slices import ROUNDING, Slice, channel_slices
from .words import capitalized

# Formatting a float takes three times as long as joining its two halves.
_DECIMALS = [f".{number:03}" for number in range(1000)]
_FLOWS_PER_CHANNEL = 10**10
_MARGIN = 10 * SECOND


def write_timeline(run: Run, path: Path) -> None:
    """Replaces the file at `path`, or raises OSError."""
    if os.path.lexists(path) and not stat.S_ISREG(path.lstat().st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with open(partial, "x", encoding="ascii") as file:
            file.writelines(_text(run))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _text(run: Run) -> Iterator[str]:
    # Safely before any row, since Perfetto drops what has a negative time.
    origin = min(run.records[rank].started + run.offsets[rank] for rank in run.records) - _MARGIN
    first_flows = {one: number * _FLOWS_PER_CHANNEL for number, one in enumerate(run.channels, 1)}
    yield '{"traceEvents":[\n'
    for position, record in enumerate(run.records.values()):
        slices = []
        for channel in record.channels:
            slices += channel_slices(run, channel, first_flows, origin)
        yield ",\n" if position else ""
        yield ",\n".join(_events(run, record, slices))
    yield "\n]}\n"


def _events(run: Run, record: RankRecord, slices: list[Slice]) -> list[str]:
    """Lays the slices out on as few tracks as possible: those on one track must not overlap."""
    pid = record.rank + 1  # Perfetto takes 0 for the kernel's idle task.
    tids, free_from = [pid], [0]
    heads = [f'{{"ph":"X","pid":{pid},"tid":{pid},"ts":']
    events: list[str] = []
    slices.sort()
    for start, length, rest in slices:
        if not length:
            events.append(f'{heads[0]}{start // 1000}{_DECIMALS[start % 1000]},"dur":0,{rest}}}')
            continue
        track = 0
        while start < free_from[track]:
            track += 1
            if track == len(tids):
                tids.append(tids[-1] + max(run.records) + 1)  # No two ranks may share one.
                heads.append(f'{{"ph":"X","pid":{pid},"tid":{tids[-1]},"ts":')
                free_from.append(start)
        free_from[track] = start + length + ROUNDING
        events.append(
            f"{heads[track]}{start // 1000}{_DECIMALS[start % 1000]},"
            f'"dur":{length // 1000}{_DECIMALS[length % 1000]},{rest}}}'
        )
    names = [("process_name", pid, f"{capitalized(run.name(record.rank))} on {record.host}")]
    names += [("thread_name", tid, "transfers") for tid in tids]
    return [
        json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": text}})
        for kind, tid, text in names
    ] + events
