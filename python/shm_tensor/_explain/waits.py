"""Reconstructs who was waiting for whom when things went wrong.

The records usually show the aftermath: one rank timed out and left, and its neighbours then lost
it. So each rank is looked at as it was at the first failure that leads to it.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from .records import SECOND, ChannelRecord, Operation, RankRecord
from .run import Run

_BLOCKED = ("waiting", "polling")
_FAILED = ("timeout", "peer_lost")
_GIVEN_UP = ("withdrawn", "closed")
_SHORTEST_HANG = 2 * SECOND
_TIMES_THE_LONGEST_WAIT = 3
# A peer's wait explains another wait only if it lasts at least this fraction of it.
_RELEVANT_PART = 0.1


@dataclass(frozen=True)
class Wait:
    """A rank's wait for a peer. The times are on the run's common clock."""

    channel: ChannelRecord
    op: Operation
    since: int
    until: int
    is_failure: bool = False
    """It timed out or lost its peer, and the rank did not recover."""
    is_listener: bool = False
    """It has no pipeline label, and another thread went on transferring during it."""

    @property
    def rank(self) -> int:
        return self.channel.rank

    @property
    def peer(self) -> int:
        return self.channel.peer

    @property
    def duration(self) -> int:
        return self.until - self.since


@dataclass
class WaitGraph:
    waits: dict[int, list[Wait]] = field(default_factory=dict)
    """For each rank that is stuck or is waited for, what it waits for. The earliest come first."""
    first_wait_for: dict[int, Wait] = field(default_factory=dict)
    """The wait that led to each rank."""
    gone: set[int] = field(default_factory=set)
    """The ranks that had died or closed by then."""


def hang_limit(run: Run) -> int:
    """Returns how long a wait must be to count as a hang, going by the run's earlier waits."""
    longest = max((channel.longest_wait for channel in run.channels), default=0)
    return max(_SHORTEST_HANG, _TIMES_THE_LONGEST_WAIT * longest)


def last_waits(run: Run, record: RankRecord) -> list[Wait]:
    """Returns the waits that the rank is still in, and the failed ones that it never got past."""
    waits = (
        _last_wait(record, channel, op, run.offsets[record.rank])
        for channel in record.channels
        for op in channel.not_done + channel.pending
        if op.state in _BLOCKED + _FAILED + _GIVEN_UP
    )
    return [wait for wait in waits if wait is not None]


def _last_wait(
    record: RankRecord, channel: ChannelRecord, op: Operation, offset: int
) -> Wait | None:
    if op.wait_began is None and op.state != "peer_lost":
        return None
    since, until = op.wait_began or op.finished or op.started, op.finished or record.written
    is_failure = op.state in _FAILED
    if is_failure and op.any_source and record.last_finished > op.started:
        return None  # Another rank served it.
    if is_failure and record.last_begun > (op.finished or since):
        return None
    is_listener = op.phase is None and op.state != "polling" and record.last_begun > since
    if is_listener and (op.state == "closed" or channel.peer_state == "closed"):
        return None  # It listened until the channel's end.
    if not is_failure:
        # A rank may poll, or wait in one thread, while its work goes on.
        since = max(since, record.last_finished)
    if since > until:
        return None
    return Wait(channel, op, since + offset, until + offset, is_failure, is_listener)


def build_graph(run: Run, limit: int) -> WaitGraph:
    """Builds the graph by following each failure and hang from peer to peer, earliest first."""
    last = {rank: last_waits(run, record) for rank, record in run.records.items()}

    def is_stuck(wait: Wait) -> bool:
        return wait.is_failure or wait.duration >= limit

    # A thread may listen for the whole run, so it counts only if nothing else is stuck.
    working = {
        r: [w for w in waits if w.is_failure or not w.is_listener] for r, waits in last.items()
    }
    if any(is_stuck(wait) for waits in working.values() for wait in waits):
        last = working
    stuck = {rank: list(filter(is_stuck, waits)) for rank, waits in last.items()}
    graph = WaitGraph()
    for first in sorted((w for waits in stuck.values() for w in waits), key=lambda w: w.until):
        if first.rank in graph.waits:
            continue
        graph.waits[first.rank] = [w for w in stuck[first.rank] if w.since <= first.until]
        queue: deque[tuple[Wait, float]] = deque((w, first.until) for w in graph.waits[first.rank])
        while queue:
            wait, moment = queue.popleft()
            graph.first_wait_for.setdefault(wait.peer, wait)
            if wait.peer in graph.waits:
                continue
            if wait.op.state == "peer_lost" and wait.until <= moment:
                graph.gone.add(wait.peer)
                waits, moment = stuck.get(wait.peer, []), math.inf
            else:
                moment = min(moment, wait.until) if wait.is_failure else moment
                shortest = min(limit, wait.duration * _RELEVANT_PART)
                waits = [
                    other
                    for other in last.get(wait.peer, []) + _ended_later(run, wait.peer, moment)
                    if other.since <= moment and (other.is_failure or other.duration >= shortest)
                ]
            graph.waits[wait.peer] = waits
            queue.extend((other, moment) for other in waits)
    return graph


def _ended_later(run: Run, rank: int, moment: float) -> list[Wait]:
    """Returns the rank's waits that were under way at that moment, and then succeeded."""
    if rank not in run.records:
        return []
    record, offset = run.records[rank], run.offsets[rank]
    if record.last_finished + offset <= moment:
        return []
    return [
        Wait(channel, op, op.wait_began + offset, op.finished + offset)
        for channel in record.channels
        for op in channel.done
        if op.wait_began and op.finished and not op.error
        if op.wait_began <= moment - offset < op.finished
    ]
