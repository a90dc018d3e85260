"""Finds each rank's pipeline stage."""

from collections.abc import Sequence

from .records import RankRecord


def find_stages(records: Sequence[RankRecord]) -> dict[int, int]:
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
