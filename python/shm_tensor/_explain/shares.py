"""Measures how much of its time each stage waits, and whether it runs ahead of the next."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median

from .records import HISTORY_LENGTH, ChannelRecord, RankRecord
from .run import Run


@dataclass
class StageShare:
    stage: int | None
    """None for a rank whose stage is unknown, which then stands alone."""
    ranks: list[int]
    """The one that waits least comes first."""
    waiting: float
    """The mean of its ranks' shares, from 0 to 1."""
    runs_ahead: bool
    """Its messages pile up at a later stage, and it has no replies to wait for."""


def stage_shares(run: Run) -> list[StageShare]:
    groups: dict[tuple[bool, int], dict[int, float]] = defaultdict(dict)
    for rank, record in run.records.items():
        if (share := _share_of_waiting(record)) is not None:
            groups[rank not in run.stages, run.stages.get(rank, rank)][rank] = share
    ahead = _ranks_that_run_ahead(run)
    return [
        StageShare(
            stage=None if is_unknown else number,
            ranks=sorted(shares, key=shares.__getitem__),
            waiting=fmean(shares.values()),
            runs_ahead=shares.keys() <= ahead,
        )
        for (is_unknown, number), shares in sorted(groups.items())
    ]


def _ranks_that_run_ahead(run: Run) -> set[int]:
    """Returns the ranks whose one-way messages pile up, at the next rank or further on."""
    receiving = [channel for channel in run.channels if channel.arrivals]
    pairs = {(channel.peer, channel.rank) for channel in receiving}
    one_way = [channel for channel in receiving if (channel.rank, channel.peer) not in pairs]
    senders = defaultdict(list)
    for channel in one_way:
        senders[channel.rank].append(channel.peer)
    ahead = [channel.peer for channel in one_way if _is_behind(run, channel)]
    for rank in ahead:  # A breadth-first search: the list grows during the loop.
        ahead += senders.pop(rank, [])
    return set(ahead)


def _is_behind(run: Run, channel: ChannelRecord) -> bool:
    """Whether messages usually lie unasked for over half of the receiver's time for one."""
    asked = {op.message: op.started for op in channel.done if op.direction == "recv"}
    if len(asked) < 2 or (sender := run.other_end(channel)) is None:
        return False
    shift = run.offsets[channel.rank] - run.offsets[sender.rank]
    delays = [asked[n] + shift - sent for n, sent in sender.departures.items() if n in asked]
    delays += [run.records[channel.rank].written - op.started for op in channel.unasked]
    period = (max(asked.values()) - min(asked.values())) / (len(asked) - 1)
    return bool(delays) and median(delays) > period / 2


def _share_of_waiting(record: RankRecord) -> float | None:
    """Returns the share of time that a rank waits, in the span that all its histories cover."""
    used = [channel for channel in record.channels if channel.done]
    # Start at the end of the first transfer, whose wait includes the peers' start-up.
    firsts = {channel: channel.done[0].finished or 0 for channel in used}
    full = [first for channel, first in firsts.items() if len(channel.history) >= HISTORY_LENGTH]
    begin, end = max(full, default=min(firsts.values(), default=0)), record.last_finished
    if end <= begin:
        return None
    waits = [
        (op.wait_began, op.finished)
        for channel in used
        for op in channel.history
        if op.wait_began and op.finished and op.finished <= end
    ]
    waits.sort()
    waited, reached = 0, begin
    for since, until in waits:  # Several threads may wait at once.
        if until > reached and until > since:
            waited += until - (since if since > reached else reached)
            reached = until
    return waited / (end - begin)
