"""Writes all ranks' operations as one trace, in the Chrome JSON format that Perfetto opens."""

import errno
import itertools
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from .records import SECOND
from .run import Run
from .slices import ROUNDING, Slice, channel_slices
from .words import capitalized, format_ranks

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
    # Start well before any row, since Perfetto drops events with a negative time.
    origin = min(run.records[rank].started + run.offsets[rank] for rank in run.records) - _MARGIN
    first_flows = {one: number * _FLOWS_PER_CHANNEL for number, one in enumerate(run.channels, 1)}
    ids = itertools.count(1)
    yield '{"traceEvents":[\n'
    # Each rank is shown as a thread, since Perfetto keeps the order of threads but not of
    # processes. It appends a number to each name.
    for position, ranks in enumerate(_pipelines(run)):
        pid = next(ids)
        yield ",\n" if position else ""
        yield _name_event("process_name", pid, pid, f"{capitalized(format_ranks(ranks))}, group")
        for rank in ranks:
            record, slices = run.records[rank], []
            for channel in record.channels:
                slices += channel_slices(run, channel, first_flows, origin)
            name = f"{capitalized(run.name(rank))} on {record.host}, track"
            yield ",\n"
            yield ",\n".join(_events(slices, name, pid, ids))
    yield "\n]}\n"


def _pipelines(run: Run) -> Iterator[list[int]]:
    """Yields each set of ranks that channels join, in the order of their stages."""
    unseen = set(run.records)
    for first in run.records:
        if first in unseen:
            unseen.remove(first)
            ranks = [first]
            for rank in ranks:  # A breadth-first search: the list grows during the loop.
                peers = {channel.peer for channel in run.records[rank].channels} & unseen
                unseen -= peers
                ranks += peers
            yield sorted(ranks, key=lambda rank: (run.stages.get(rank, 0), rank))


def _events(slices: list[Slice], name: str, pid: int, ids: Iterator[int]) -> list[str]:
    """Returns a rank's slices as events, on as few tracks as keeps them from overlapping."""
    events: list[str] = []
    heads: list[str] = []
    free_from: list[int] = []

    def add_track(start: int) -> None:
        tid = next(ids)
        events.append(_name_event("thread_name", pid, tid, name))
        heads.append(f'{{"ph":"X","pid":{pid},"tid":{tid},"ts":')
        free_from.append(start)

    add_track(0)
    slices.sort()
    for start, length, rest in slices:
        if not length:
            events.append(f'{heads[0]}{start // 1000}{_DECIMALS[start % 1000]},"dur":0,{rest}}}')
            continue
        track = 0
        while start < free_from[track]:
            track += 1
            if track == len(heads):
                add_track(start)
        free_from[track] = start + length + ROUNDING
        events.append(
            f"{heads[track]}{start // 1000}{_DECIMALS[start % 1000]},"
            f'"dur":{length // 1000}{_DECIMALS[length % 1000]},{rest}}}'
        )
    return events


def _name_event(kind: str, pid: int, tid: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})
