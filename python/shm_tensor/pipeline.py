"""A pipeline stage's two neighbours, with tensors by direction and microbatch."""

from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

import torch
import torch.distributed as dist

from ._connect.options import whole_number
from ._connect.peers import Peers
from ._native.work import Work
from .channel import Channel, open_peers, resolve_store

__all__ = ["Direction", "Pipeline", "connect"]

Direction = Literal["forward", "backward"]
_OPPOSITE: dict[Direction, Direction] = {"forward": "backward", "backward": "forward"}


def _tag(direction: Direction, microbatch: int) -> int:
    """Each direction has its own tags, because with two stages both use one channel."""
    return 2 * whole_number("microbatch", microbatch, 0, 2**62 - 1) + (direction == "backward")


class Pipeline:
    """Forward tensors go to the next rank, and backward ones to the previous. See connect()."""

    def __init__(self, peers: Peers[Channel], prev_rank: int | None, next_rank: int | None) -> None:
        self._peers = peers
        towards: dict[Direction, int | None] = {"forward": next_rank, "backward": prev_rank}
        self._towards = {way: peers[rank] for way, rank in towards.items() if rank is not None}

    @property
    def channels(self) -> dict[int, Channel]:
        """By the neighbour's rank, for `transport`, `stats()` and `empty()`."""
        return dict(self._peers.channels)

    def send(self, direction: Direction, microbatch: int, t: torch.Tensor) -> None:
        self._channel(direction, sending=True).send(t, _tag(direction, microbatch))

    def isend(self, direction: Direction, microbatch: int, t: torch.Tensor) -> Work[None]:
        return self._channel(direction, sending=True).isend(t, _tag(direction, microbatch))

    def recv(
        self,
        direction: Direction,
        microbatch: int,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> torch.Tensor:
        channel, tag = self._source(direction, microbatch)
        return channel.recv(tag, out=out, timeout=timeout)

    def irecv(
        self, direction: Direction, microbatch: int, *, out: torch.Tensor | None = None
    ) -> Work[torch.Tensor]:
        channel, tag = self._source(direction, microbatch)
        return channel.irecv(tag, out=out)

    def try_recv(self, direction: Direction, microbatch: int) -> torch.Tensor | None:
        channel, tag = self._source(direction, microbatch)
        return channel.try_recv(tag)

    def close(self) -> None:
        self._peers.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            for channel in self._peers.channels.values():
                channel.__exit__(kind, error, traceback)

    def _source(self, direction: Direction, microbatch: int) -> tuple[Channel, int]:
        return self._channel(direction, sending=False), _tag(direction, microbatch)

    def _channel(self, direction: Direction, *, sending: bool) -> Channel:
        if direction not in _OPPOSITE:
            raise ValueError(f"direction must be 'forward' or 'backward', not {direction!r}")
        way = direction if sending else _OPPOSITE[direction]
        if way not in self._towards:
            raise ValueError(
                f"this stage cannot {'send' if sending else 'receive'} {direction} tensors: its "
                f"{'next_rank' if way == 'forward' else 'prev_rank'} is None"
            )
        return self._towards[way]


def connect(
    prev_rank: int | None,
    next_rank: int | None,
    *,
    name: str = "pipeline",
    store: dist.Store | None = None,
    rank: int | None = None,
    **options: Any,
) -> Pipeline:
    """Connects to both neighbours, by global rank, and waits for them to call this too.

    Pass None at an open end. For an interleaved schedule the stages form a ring.
    The options are those of shm_tensor.connect().
    """
    store, rank = resolve_store(store, rank, max(prev_rank or 0, next_rank or 0))
    pipeline = Pipeline(open_peers(store, rank, name=name, **options), prev_rank, next_rank)
    try:
        for channel in pipeline.channels.values():
            channel.wait_connected()
    except BaseException as error:
        pipeline.__exit__(type(error), error, None)
        raise
    return pipeline
