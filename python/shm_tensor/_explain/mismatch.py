"""Finds the message that a stuck receive has missed.

Most messages that nobody has asked for are only early, so a candidate must look like a mistake.
"""

from typing import NamedTuple

from .records import ChannelRecord, Operation
from .run import Run
from .waits import Wait


class Miss(NamedTuple):
    channel: ChannelRecord
    """The end that holds the message."""
    message: Operation
    by: str
    """Either tag or direction."""


def find_miss(run: Run, wait: Wait) -> Miss | None:
    wanted = wait.op
    if wanted.direction != "recv" or wanted.tag is None or wanted.state == "done":
        return None
    if any(message.tag == wanted.tag for message in wait.channel.unasked):
        return None  # It came, but late.
    for message in wait.channel.unasked:
        if _is_reversed(wanted, message):
            return Miss(wait.channel, message, "direction")
    for message in wait.channel.unasked:
        if _has_wrong_tag(wait.channel, wanted, message):
            return Miss(wait.channel, message, "tag")
    # The receiver or the sender may be using the wrong neighbour.
    sender = run.records.get(wait.peer)
    elsewhere = [*run.records[wait.rank].channels]
    elsewhere += filter(None, map(run.other_end, sender.channels if sender else []))
    for channel in elsewhere:
        for message in channel.unasked:
            if channel is not wait.channel and _is_misrouted(wait, channel, message):
                return Miss(channel, message, "direction")
    return None


def _is_reversed(wanted: Operation, message: Operation) -> bool:
    """Whether they are the same microbatch, one forward and the other backward."""
    return (
        {wanted.phase, message.phase} == {"forward", "backward"}
        and wanted.microbatch is not None
        and (wanted.microbatch, wanted.chunk) == (message.microbatch, message.chunk)
    )


def _has_wrong_tag(channel: ChannelRecord, wanted: Operation, message: Operation) -> bool:
    if wanted.phase and message.phase:
        return (wanted.phase, wanted.chunk) == (message.phase, message.chunk)
    for op in channel.done:
        if op.direction == "recv" and op.tag == wanted.tag and _came_after(op, message):
            return False  # The awaited tag has worked since.
    return not {wanted.tag, message.tag} <= _tags_received(channel)


def _came_after(op: Operation, other: Operation) -> bool:
    return op.message is not None and other.message is not None and op.message > other.message


def _is_misrouted(wait: Wait, channel: ChannelRecord, message: Operation) -> bool:
    """Whether a message on another channel looks like the one that `wait` expects."""
    if wait.op.phase and message.phase:
        # A stage normally sends a microbatch forward before it sends its gradient back.
        is_ordinary = channel.rank != wait.rank and message.phase == "forward"
        return _is_reversed(wait.op, message) and not is_ordinary
    return message.tag == wait.op.tag and message.tag not in _tags_received(channel)


def _tags_received(channel: ChannelRecord) -> set[int | None]:
    return {op.tag for op in channel.done if op.direction == "recv"}
