"""Reads the folder that the ranks write to, and asks running ranks to write."""

import os
import stat
import time
from collections import defaultdict
from pathlib import Path

from .parse import Unreadable, parse_record
from .records import RankRecord
from .words import count, some

REQUEST = "request"
TIMELINE = "timeline.json"

_LARGEST_FILE = 1 << 30
# Ranks look at the request twice a second.
_QUIET_SECONDS = 1.0
_FIRST_ANSWER_SECONDS = 3.0
_ASK_SECONDS = 8.0


def read_folder(folder: Path, timeline: Path) -> tuple[list[RankRecord], list[str]]:
    """Returns the newest run's records, and a note on everything that was left out."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        return [], [f"{folder} cannot be read: {error.strerror}."]
    records, notes, foreign = [], [], []
    for name in names:
        if _is_record(name):
            try:
                records.append(parse_record(name, _read_file(folder / name)))
            except Unreadable as error:
                notes.append(f"Skipped {name}: {error}.")
        elif name not in (REQUEST, TIMELINE, timeline.name) and not name.endswith(".tmp"):
            foreign.append(name)
    if foreign:
        notes.append(f"Skipped what is not named like a record: {some(foreign)}.")
    newest = _newest_run(records)
    if older := [record.file for record in records if newest.get(record.rank) is not record]:
        notes.append(f"Skipped {count(len(older), 'record')} of earlier runs: {some(older)}.")
    return [newest[rank] for rank in sorted(newest)], notes


def _is_record(name: str) -> bool:
    return name.startswith("rank-") and name.endswith(".json")


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a FIFO would wait for its writer.
            raise Unreadable("it is not a regular file")
        if status.st_size > _LARGEST_FILE:
            raise Unreadable("it is too large to be a record")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None


def _newest_run(records: list[RankRecord]) -> dict[int, RankRecord]:
    """Returns the newest run's records by rank.

    Those are the records written since the last process started, and any that share a channel with
    one of them.
    """
    if not records:
        return {}
    by_channel = defaultdict(list)
    for record in records:
        for channel in record.channels:
            by_channel[channel.id].append(record)
    by_channel.pop(None, None)
    latest = max(records, key=lambda record: record.started)
    run = [record for record in records if record is latest or record.written >= latest.started]
    seen = set(run)
    for record in run:  # A breadth-first search: the list grows during the loop.
        for channel in record.channels:
            peers = [peer for peer in by_channel.pop(channel.id, []) if peer not in seen]
            seen.update(peers)
            run += peers
    return {record.rank: record for record in sorted(run, key=lambda r: (r.started, r.written))}


def ask_for_records(folder: Path) -> list[str]:
    """Asks running ranks for records, and waits for the writes. Returns a note if none came."""
    try:
        before = latest = _versions(folder)
        (folder / REQUEST).touch()
        began = time.monotonic()
        deadline = began + _FIRST_ANSWER_SECONDS
        while time.monotonic() < min(deadline, began + _ASK_SECONDS):
            time.sleep(0.1)
            if (versions := _versions(folder)) != latest:
                latest, deadline = versions, time.monotonic() + _QUIET_SECONDS
    except OSError as error:
        return [f"The ranks could not be asked: {folder / REQUEST}: {error.strerror}."]
    if latest == before:
        return [f"No running rank answered within {_FIRST_ANSWER_SECONDS:g} s."]
    return []


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns each record's inode and mtime, to detect a rewrite without comparing clocks."""
    return {
        entry.name: (entry.inode(), entry.stat(follow_symlinks=False).st_mtime_ns)
        for entry in os.scandir(folder)
        if _is_record(entry.name)
    }
