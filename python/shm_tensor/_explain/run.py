"""One run's records, joined: the two ends of each channel, one clock, and the stages."""

from collections.abc import Sequence

from .records import ChannelRecord, RankRecord

_LARGEST_WORLD = 1 << 20


class Run:
    def __init__(self, records: Sequence[RankRecord]) -> None:
        self.records = {record.rank: record for record in records}
        self.channels = [channel for record in records for channel in record.channels]
        self.stages = _find_stages(records)
        self._ends = {(one.id, one.rank): one for one in self.channels if one.id is not None}
        self.offsets = self._clock_offsets()
        """What to add to each rank's times, to compare them with another's."""

    def other_end(self, channel: ChannelRecord) -> ChannelRecord | None:
        return None if channel.id is None else self._ends.get((channel.id, channel.peer))

    def written(self, rank: int) -> int:
        return self.records[rank].written + self.offsets[rank]

    def has_exited(self, rank: int) -> bool:
        return rank in self.records and self.records[rank].reason == "exit"

    def missing_ranks(self) -> set[int]:
        """Returns the ranks of the job that have no record."""
        world = max((record.world_size or 0 for record in self.records.values()), default=0)
        expected = {*range(min(world, _LARGEST_WORLD)), *(one.peer for one in self.channels)}
        return expected - self.records.keys()

    def name(self, rank: int) -> str:
        return f"stage {self.stages[rank]} (rank {rank})" if rank in self.stages else f"rank {rank}"

    def _clock_offsets(self) -> dict[int, int]:
        """Returns the least clock offsets with which no message arrives before it was sent."""
        latencies: dict[tuple[str, str], int] = {}
        for channel in self.channels:
            if (other := self.other_end(channel)) is None:
                continue
            hosts = self.records[channel.rank].host, self.records[other.rank].host
            if hosts[0] != hosts[1]:
                sent, arrived = channel.departures, other.arrivals
                if times := [arrived[n] - sent[n] for n in sent.keys() & arrived.keys()]:
                    latencies[hosts] = min(min(times), latencies.get(hosts, times[0]))
        offsets = {record.host: 0 for record in self.records.values()}
        # Bellman-Ford. With drifting clocks it may not converge, so the rounds are limited.
        for _ in range(len(offsets)):
            before = dict(offsets)
            for (sender, receiver), latency in latencies.items():
                offsets[receiver] = max(offsets[receiver], offsets[sender] - latency)
            if offsets == before:
                break
        return {rank: offsets[record.host] for rank, record in self.records.items()}


def _find_stages(records: Sequence[RankRecord]) -> dict[int, int]:
    """Returns the stages by rank: from the labels, or else from the direction of the tensors."""
    stages: dict[int, int] = {}
    following: dict[int, int] = {}
    for record in records:
        for channel in record.channels:
            # The newest few are enough, and there may be a million.
            for op in channel.history[-4:] + channel.pending[:4]:
                if op.stage is not None:
                    stages[channel.peer if op.state == "unasked" else record.rank] = op.stage
                if op.phase in ("forward", "backward"):
                    if (op.phase == "forward") == (op.direction == "send"):
                        following[record.rank] = channel.peer
                    else:
                        following[channel.peer] = record.rank
    preceding = {after: before for before, after in following.items()}
    # Backwards first: in a ring, the stage after the last is 0.
    _spread(stages, preceding, -1)
    _spread(stages, following, +1)
    for record in records:
        if record.rank not in preceding and _has_one_neighbour(record, following.get(record.rank)):
            stages.setdefault(record.rank, 0)
    _spread(stages, following, +1)
    return stages


def _has_one_neighbour(record: RankRecord, neighbour: int | None) -> bool:
    """Whether `neighbour` is the rank's only peer in this pipeline, which then ends here.

    It goes by channels and not by traffic, since a neighbour may not have sent yet.
    """
    names = {channel.name for channel in record.channels if channel.peer == neighbour}
    return {channel.peer for channel in record.channels if channel.name in names} == {neighbour}


def _spread(stages: dict[int, int], neighbours: dict[int, int], step: int) -> None:
    for rank in list(stages):
        while rank in neighbours and neighbours[rank] not in stages and stages[rank] + step >= 0:
            stages[neighbours[rank]] = stages[rank] + step
            rank = neighbours[rank]
