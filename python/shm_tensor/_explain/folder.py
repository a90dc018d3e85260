"""Reads the folder that the ranks write to, and asks running ranks to write."""

import os
import stat
import time
from collections import defaultdict
from pathlib import Path

from .parse import Unreadable, parse_record
from .records import RankRecord
from .words import capitalized, count, format_ranks, some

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
        if is_record_name(name):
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


def is_record_name(name: str) -> bool:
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


def ask_and_read(folder: Path, timeline: Path) -> tuple[list[RankRecord], list[str]]:
    """Asks running ranks for records, and then reads the folder. Notes who did not answer."""
    try:
        answered = _ask(folder)
    except OSError as error:
        records, notes = read_folder(folder, timeline)
        why = f"The ranks could not be asked: {folder / REQUEST}: {error.strerror}."
        return records, [why, *notes]
    records, notes = read_folder(folder, timeline)
    if not answered:
        notes.insert(0, f"No running rank answered within {_FIRST_ANSWER_SECONDS:g} s.")
    elif silent := [r.rank for r in records if r.file not in answered and r.reason != "exit"]:
        who = capitalized(format_ranks(silent))
        notes.insert(0, f"{who} did not answer, and may be stopped or dead. Old records are used.")
    return records, notes


def _ask(folder: Path) -> set[str]:
    """Makes the request, and returns the files written once no further rank answers."""
    before, answered = _versions(folder).items(), set[str]()
    (folder / REQUEST).touch()
    began = time.monotonic()
    deadline = began + _FIRST_ANSWER_SECONDS
    while time.monotonic() < min(deadline, began + _ASK_SECONDS):
        time.sleep(0.1)
        if new := {name for name, _ in _versions(folder).items() - before} - answered:
            answered |= new
            deadline = time.monotonic() + _QUIET_SECONDS
    return answered


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns each record's inode and mtime, to detect a rewrite without comparing clocks."""
    return {
        entry.name: (entry.inode(), entry.stat(follow_symlinks=False).st_mtime_ns)
        for entry in os.scandir(folder)
        if is_record_name(entry.name)
    }
