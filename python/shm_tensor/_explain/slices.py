"""Turns a channel's rows into the timeline's slices.

They are formatted by hand, because a large job has a million and json.dumps takes too long.
"""

import json
from collections.abc import Mapping
from functools import lru_cache

from .records import ChannelRecord, Operation
from .run import Run
from .words import subject

Slice = tuple[int, int, str]
"""Its start and its length in nanoseconds, and the rest of its JSON. A length of 0 is a mark."""
ROUNDING = 2
"""Nanoseconds by which Perfetto may move a slice's end: it reads times as microseconds."""


def channel_slices(
    run: Run, channel: ChannelRecord, first_flows: Mapping[ChannelRecord, int], origin: int
) -> list[Slice]:
    """Returns a slice for each send and each wait, and a mark where each message arrived.

    Arrows end at the marks, and not at the waits, since a wait may begin before the send.
    """
    shift, written = run.offsets[channel.rank] - origin, run.records[channel.rank].written
    peer_shift = run.offsets.get(channel.peer, 0) - origin + ROUNDING
    peer = f"{channel.peer}}}"  # Ends the "args" object that _arguments() leaves open.
    # An arrow needs both ends, and one of them may have left its history.
    other = run.other_end(channel)
    delivered, sent = (other.arrivals, other.departures) if other else ({}, {})
    outgoing, incoming = first_flows[channel], first_flows[other] if other else 0
    slices: list[Slice] = []
    add = slices.append
    for op in channel.history + channel.pending:
        state, message, began, finished = op.state, op.message, op.wait_began, op.finished
        if is_done := state == "done" and op.tag is not None:
            head, wait = _transfer_text(op[:7], op.label)
        else:
            head, wait = _other_text(channel, op)
        end = (finished or written) + shift
        if op.direction == "send":
            start = op.started + shift
            if message is not None and message in delivered and message in channel.departures:
                text = f'{head}{peer},"bind_id":{outgoing + message},"flow_out":true'
            else:
                text = head + peer
            add((start, end - start if end > start else 0, text))
            continue
        if began and (start := began + shift) < end:
            add((start, end - start, wait))
        elif not finished:
            end = op.started + shift
        if (is_done or state == "unasked") and message is not None and message in sent:
            # Clocks that drift leave a few arrivals too early.
            earliest = sent[message] + peer_shift
            text = f'{head}{peer},"bind_id":{incoming + message},"flow_in":true'
            add((end if end > earliest else earliest, 0, text))
        else:
            add((end, 0, head + peer))
    return slices


@lru_cache(maxsize=1 << 16)
def _transfer_text(first_columns: tuple[object, ...], label: str | None) -> tuple[str, str]:
    """Returns the JSON of a finished transfer, up to its peer's number, and that of its wait."""
    details = dict(zip(Operation._fields, first_columns, strict=False))
    what = label or f"tag {details['tag']}"
    return _name(f"{details['direction']} {what}") + _arguments(details), _name(f"wait for {what}")


def _other_text(channel: ChannelRecord, op: Operation) -> tuple[str, str]:
    """As _transfer_text, for any other row."""
    state = "" if op.state == "done" else f"{op.state}: "
    name = "connect" if op.tag is None else f"{op.direction} {subject(op)}"
    arguments = _arguments(op._asdict() | {"channel": channel.name})
    return _name(state + name) + arguments, _name(f"{state}wait for {subject(op)}")


def _name(text: str) -> str:
    return f'"name":{json.dumps(text)}'


def _arguments(details: Mapping[str, object]) -> str:
    keys = ("channel", "tag", "dtype", "shape", "bytes", "route", "error")
    known = {key: details[key] for key in keys if details.get(key) is not None}
    return f',"args":{json.dumps(known, separators=(",", ":"))[:-1]},"peer":'
