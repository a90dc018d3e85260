"""Builds the text of each kind of finding, with its remedy."""

from dataclasses import dataclass, field

from .describe import describe_error, describe_place, describe_wait, describe_waits
from .mismatch import Miss
from .run import Run
from .waits import Wait, WaitGraph
from .words import capitalized, count, format_duration, format_ranks, format_size, some, subject

_NO_CHANNEL_YET = (
    "a rank writes nothing until it opens a channel, which torch.distributed does at its first "
    "send or receive"
)


@dataclass
class Finding:
    kind: str
    ranks: list[int]
    """The ranks to look at."""
    cause: str
    details: list[str]
    remedy: str
    waits: list[Wait]
    blocked: list[int] = field(default_factory=list)
    """The other ranks that wait because of it."""


def cycle(run: Run, waits: list[Wait]) -> Finding:
    ranks = [wait.rank for wait in waits]
    remedy = (
        "One of them has to send before it receives. Check that all run the same schedule, with "
        "the same number of microbatches."
    )
    if all(wait.op.tag is None for wait in waits):
        remedy = (
            "Check that both ends of each channel give connect() each other's rank and one name."
        )
    elif all(wait.channel.id is None for wait in waits):
        remedy += " None has connected yet, so check too that they use one group or channel name."
    cause = f"Deadlock: {format_ranks(ranks)} wait for each other in a cycle."
    if any(wait.op.any_source for wait in waits) and (missing := run.missing_ranks()):
        others = format_ranks(missing)
        sender = f"one of {others}" if len(missing) > 1 else others
        cause = f"{capitalized(format_ranks(ranks))} wait for each other, unless {sender} sends."
        remedy = f"Look at {others} first: {_NO_CHANNEL_YET}. Otherwise: {remedy}"
    return Finding("cycle", ranks, cause, describe_waits(run, waits), remedy, waits)


def mismatch(run: Run, graph: WaitGraph, wait: Wait, miss: Miss) -> Finding:
    sender, holder = miss.channel.peer, miss.channel.rank
    sent = subject(miss.message)
    if sent == subject(wait.op) and miss.by == "tag":
        sent += f" with tag {miss.message.tag}, not {wait.op.tag},"
    if miss.channel.name != wait.channel.name:
        sent += f" on channel {miss.channel.name!r}, not {wait.channel.name!r},"
    details = [
        describe_wait(run, wait),
        f"{capitalized(run.name(sender))} sent {sent} to {run.name(holder)}, which has not asked "
        "for it.",
        *_doing(run, graph, wait.peer),
    ]
    if miss.by == "direction":
        remedy = "Check which way each of the two goes, and each rank's neighbours."
    elif wait.op.label:
        remedy = "Check that both stages have the same settings, and number the microbatches alike."
    else:
        remedy = "Give the send and the receive the same tag."
    cause = f"A send and a receive miss each other by {miss.by}."
    return Finding("mismatch", [wait.rank, sender], cause, details, remedy, [wait])


def full_backlog(run: Run, graph: WaitGraph, wait: Wait) -> Finding:
    is_send = wait.op.direction == "send"
    sender, receiver = (wait.rank, wait.peer) if is_send else (wait.peer, wait.rank)
    details = [describe_wait(run, wait), *_doing(run, graph, wait.peer)]
    end = run.other_end(wait.channel) if is_send else wait.channel
    if end is not None and end.unasked:
        number = count(len(end.unasked) + end.pending_omitted, "message")
        subjects = some(list(dict.fromkeys(map(subject, end.unasked))))
        size = format_size(sum(op.bytes or 0 for op in end.unasked))
        amount = number if end.pending_omitted else f"{size} in {number}"
        limit = format_size(end.backlog_limit)
        details.insert(
            0, f"It has not asked for {amount} ({subjects}). Its limit is {limit} beyond the pool."
        )
    cause = f"The backlog of {run.name(receiver)} is full, so {run.name(sender)} cannot send to it."
    remedy = "Receive those messages earlier, or raise SHM_TENSOR_BACKLOG_BYTES on the receiver."
    return Finding("backlog", [receiver, sender], cause, details, remedy, [wait])


def died(run: Run, rank: int, waits: list[Wait]) -> Finding:
    if record := run.records.get(rank):
        cause = f"{capitalized(run.name(rank))} died. It was pid {record.pid} on {record.host}."
    else:
        cause = f"{capitalized(run.name(rank))} died, and left no record."
    details = describe_error(run, rank) + describe_waits(run, waits)
    remedy = (
        "Read the end of its log. If that shows nothing, look for the out-of-memory killer in its "
        "host's dmesg, or for a lost link."
    )
    return Finding("died", [rank], cause, details, remedy, waits)


def left(run: Run, rank: int, waits: list[Wait]) -> Finding:
    what = "exited" if run.has_exited(rank) else "closed its channel"
    cause = f"{capitalized(run.name(rank))} {what} while it was still needed."
    details = describe_error(run, rank) + describe_waits(run, waits)
    remedy = (
        "Look for an exception in its log. If there is none, check that all ranks run the same "
        "number of steps and microbatches."
    )
    return Finding("left", [rank], cause, details, remedy, waits)


def no_record(run: Run, rank: int, waits: list[Wait]) -> Finding:
    cause = f"{capitalized(run.name(rank))} is waited for, and left no record."
    if rank in run.records:
        age = format_duration(waits[0].until - run.written(rank))
        cause = f"{cause[:-1]} of that time: its last is {age} older."
    remedy = (
        "Check that it started, was not stopped or killed, and writes to this folder. If its host "
        "has a folder of its own, copy its file here."
    )
    if rank not in run.records and all(wait.channel.peer_state == "unknown" for wait in waits):
        remedy = f"See whether it is stuck elsewhere: {_NO_CHANNEL_YET}. Otherwise: {remedy}"
    return Finding("no-record", [rank], cause, describe_waits(run, waits), remedy, waits)


def not_waiting(run: Run, rank: int, waits: list[Wait]) -> Finding:
    cause = f"{capitalized(run.name(rank))} waits for nobody, while others wait for it."
    details = describe_place(run, rank, waits[0].until) + describe_error(run, rank)
    details += describe_waits(run, waits)
    remedy = (
        "Look at what it does outside the pipeline, such as loading data or a collective. If it "
        "is only slow, raise the timeout."
    )
    return Finding("not-waiting", [rank], cause, details, remedy, waits)


def failed(run: Run, rank: int) -> Finding | None:
    """Returns a finding if the rank's last operation raised."""
    if not (details := describe_error(run, rank)):
        return None
    cause = f"{capitalized(run.name(rank))} stopped after an error."
    return Finding("failed", [rank], cause, details, "Read the end of its log.", [])


def _doing(run: Run, graph: WaitGraph, rank: int) -> list[str]:
    """Describes what the other rank of a pair is doing meanwhile."""
    if waits := graph.waits.get(rank):
        return [describe_wait(run, waits[0])]
    if rank in graph.gone:
        return [f"{capitalized(run.name(rank))} has left."]
    return describe_place(run, rank, graph.first_wait_for[rank].until)
