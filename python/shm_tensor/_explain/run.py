"""One run's records, joined: the two ends of each channel, one clock, and the stages."""

from collections.abc import Sequence

from .records import ChannelRecord, RankRecord
from .stages import find_stages

_LARGEST_WORLD = 1 << 20


class Run:
    def __init__(self, records: Sequence[RankRecord]) -> None:
        self.records = {record.rank: record for record in records}
        self.channels = [channel for record in records for channel in record.channels]
        self.stages = find_stages(records)
        self._ends = {(one.id, one.rank): one for one in self.channels if one.id is not None}
        self.offsets = self._clock_offsets()
        """What to add to each rank's times, to compare them with another's."""

    def other_end(self, channel: ChannelRecord) -> ChannelRecord | None:
        return None if channel.id is None else self._ends.get((channel.id, channel.peer))

    def written(self, rank: int) -> int:
        return self.records[rank].written + self.offsets[rank]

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
