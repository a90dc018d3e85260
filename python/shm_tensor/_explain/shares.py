"""Measures how much of its time each stage waits. The slowest stage is the one that waits least."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from .records import HISTORY_LENGTH, RankRecord
from .run import Run


@dataclass
class StageShare:
    stage: int | None
    """None for a rank whose stage is unknown, which then stands alone."""
    ranks: list[int]
    """The one that waits least comes first."""
    waiting: float
    """The mean of its ranks' shares, from 0 to 1."""


def stage_shares(run: Run) -> list[StageShare]:
    groups: dict[tuple[bool, int], dict[int, float]] = defaultdict(dict)
    for rank, record in run.records.items():
        if (share := _share_of_waiting(record)) is not None:
            groups[rank not in run.stages, run.stages.get(rank, rank)][rank] = share
    return [
        StageShare(
            stage=None if is_unknown else number,
            ranks=sorted(shares, key=shares.__getitem__),
            waiting=fmean(shares.values()),
        )
        for (is_unknown, number), shares in sorted(groups.items())
    ]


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
