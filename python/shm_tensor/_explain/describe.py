"""Sentences about ranks: what they wait for, where they are, and how they failed."""

import re
from collections import defaultdict

from .run import Run
from .waits import Wait
from .words import capitalized, format_duration, format_ranks, subject

_WAITS_SHOWN = 4
_PLACES_SHOWN = 3
_FRAMES_SHOWN = 3
_LIBRARY_FRAME = re.compile(
    r"/(torch|shm_tensor)/|/lib/python3[.\d]*/(?!(site|dist)-packages/)|^<frozen "
)
_ENDINGS = {"timeout": ", and timed out", "withdrawn": ", and gave up"}


def describe_wait(run: Run, wait: Wait) -> str:
    op, peer = wait.op, "any rank" if wait.op.any_source else run.name(wait.peer)
    is_over = op.finished is not None
    if op.tag is None:
        action = f"to connect to {peer} on channel {wait.channel.name!r}"
    elif op.direction == "send":
        action = f"to send {subject(op)} to {peer}"
    else:
        action = f"for {subject(op)} from {peer}"
    if op.tag is not None and wait.channel.peer_state == "unknown":
        action += f", which has not connected on channel {wait.channel.name!r}"
    if op.wait_began is None:
        verb = "tried" if op.direction == "send" else "asked"
    else:
        verb = f"{'waited' if is_over else 'has waited'} {format_duration(wait.duration)}"
    return f"{capitalized(run.name(wait.rank))} {verb} {action}{_ENDINGS.get(op.state, '')}."


def describe_waits(run: Run, waits: list[Wait]) -> list[str]:
    lines = [describe_wait(run, wait) for wait in waits[:_WAITS_SHOWN]]
    if len(waits) > _WAITS_SHOWN:
        lines.append(f"And {len(waits) - _WAITS_SHOWN} more, which --json lists.")
    return lines


def describe_place(run: Run, rank: int, moment: int) -> list[str]:
    """Says where a rank was at that moment, as far as its record can tell."""
    if (record := run.records.get(rank)) is None:
        return []
    name, offset = capitalized(run.name(rank)), run.offsets[rank]
    rows = [op for channel in record.channels for op in channel.history + channel.pending]
    later = [op for op in rows if op.state != "unasked" and op.started + offset > moment]
    if later:  # Then the stack is from afterwards.
        op = min(later, key=lambda op: op.started)
        what = f"{'sending' if op.direction == 'send' else 'receiving'} {subject(op)}"
        delay = format_duration(op.started + offset - moment)
        return [f"{name} went on {delay} later, by {what}."]
    has_exited = run.has_exited(rank)
    if has_exited and all(map(_is_library_frame, record.stack or [])):
        return [f"{name} has exited since."]
    if not record.stack:
        return [
            f"{name} has no stack in its record, as when a thread holds the GIL. Try `py-spy dump "
            f"--native --pid {record.pid}` on {record.host}."
        ]
    innermost, *callers = _useful_frames(record.stack)
    verb = "has exited since, and was last seen" if has_exited else "is"
    return [f"{name} {verb} at {innermost}", *(f"  called from {frame}" for frame in callers)]


def describe_silence(run: Run, limit: int) -> list[str]:
    """Says where the running ranks are, if none has finished a transfer for `limit`."""
    records = run.records.values()
    if not any(record.last_finished for record in records):
        return []
    running = [record for record in records if record.reason in ("request", "neighbour")]
    last = max(record.last_finished + run.offsets[record.rank] for record in records)
    silence = max((run.written(record.rank) for record in running), default=last) - last
    if silence < limit:
        return []
    places = defaultdict(list)
    for record in running:
        if record.stack:
            places[_useful_frames(record.stack)[0]].append(record.rank)
    rarest = sorted(places.items(), key=lambda item: len(item[1]))[:_PLACES_SHOWN]
    return [
        f"No transfer has ended for {format_duration(silence)}. If the job hangs, it does so "
        "outside the channels.",
        *(
            f"{capitalized(format_ranks(ranks))} {'are' if ranks[1:] else 'is'} at {place}"
            for place, ranks in rarest
        ),
    ]


def describe_error(run: Run, rank: int) -> list[str]:
    """Quotes the error of the rank's last operation, if it had one of its own."""
    if (record := run.records.get(rank)) is None:
        return []
    errors = [
        f"Its last operation, on {subject(op)}, failed: {op.error or 'no reason was recorded'}"
        for channel in record.channels
        for op in channel.not_done
        if op.state == "failed" and (op.finished or op.started) >= record.last_begun
    ]
    return errors[-1:]


def _is_library_frame(frame: str) -> bool:
    """Whether a frame is in torch, in this package or in Python itself."""
    return _LIBRARY_FRAME.search(frame) is not None


def _useful_frames(stack: list[str]) -> list[str]:
    """Returns the innermost frame, then its nearest callers outside torch, us and Python."""
    innermost, *callers = reversed(stack)
    shown = [innermost, *(one for one in callers if not _is_library_frame(one))][:_FRAMES_SHOWN]
    return [re.sub(r".*/(site|dist)-packages/", "", frame, count=1) for frame in shown]
