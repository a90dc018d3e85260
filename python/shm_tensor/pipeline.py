"""A pipeline stage's two neighbours, with tensors by direction and microbatch."""

import contextlib
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

import torch
import torch.distributed as dist

from ._connect.options import whole_number
from ._connect.peers import Peers
from ._native.labels import labelled
from .channel import Channel, Work, open_peers, resolve_store

__all__ = ["Direction", "Pipeline", "connect"]

Direction = Literal["forward", "backward"]
_OPPOSITE: dict[Direction, Direction] = {"forward": "backward", "backward": "forward"}


class Pipeline:
    """A stage's channels. Forward tensors go to the next rank, backward ones to the previous.

    Get one from connect().
    """

    def __init__(
        self,
        peers: Peers[Channel],
        prev_rank: int | None,
        next_rank: int | None,
        stage: int | None = None,
    ) -> None:
        self._peers = peers
        self._stage = 0 if stage is None and prev_rank is None else stage
        towards: dict[Direction, int | None] = {"forward": next_rank, "backward": prev_rank}
        self._towards = {way: peers[rank] for way, rank in towards.items() if rank is not None}

    @property
    def channels(self) -> dict[int, Channel]:
        """The channels by the neighbour's rank, for `transport`, `stats()` and `empty()`."""
        return dict(self._peers.channels)

    def send(self, direction: Direction, microbatch: int, t: torch.Tensor) -> None:
        channel, tag = self._route(direction, microbatch, sending=True)
        return channel.send(t, tag)

    def isend(self, direction: Direction, microbatch: int, t: torch.Tensor) -> Work[None]:
        channel, tag = self._route(direction, microbatch, sending=True)
        return channel.isend(t, tag)

    def recv(
        self,
        direction: Direction,
        microbatch: int,
        *,
        out: torch.Tensor | None = None,
        timeout: float | timedelta | None = None,
    ) -> torch.Tensor:
        channel, tag = self._route(direction, microbatch, sending=False)
        return channel.recv(tag, out=out, timeout=timeout)

    def irecv(
        self, direction: Direction, microbatch: int, *, out: torch.Tensor | None = None
    ) -> Work[torch.Tensor]:
        channel, tag = self._route(direction, microbatch, sending=False)
        return channel.irecv(tag, out=out)

    def try_recv(self, direction: Direction, microbatch: int) -> torch.Tensor | None:
        channel, tag = self._route(direction, microbatch, sending=False)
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
        with contextlib.ExitStack() as stack:  # Closes them all, even if one raises.
            for channel in self._peers.retire():
                stack.callback(channel.__exit__, kind, error, traceback)

    def _route(
        self, direction: Direction, microbatch: int, *, sending: bool
    ) -> tuple[Channel, int]:
        """Returns the channel and the tag of a transfer."""
        channel = self._channel(direction, sending=sending)
        microbatch = whole_number("microbatch", microbatch, 0, 2**62 - 1)
        is_forward = direction == "forward"
        # Each direction has its own tags, because with two stages both use one channel.
        tag = 2 * microbatch + (not is_forward)
        return channel, labelled(
            tag, is_forward=is_forward, stage=self._stage, microbatch=microbatch
        )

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
    stage: int | None = None,
    **options: Any,
) -> Pipeline:
    """Connects to both neighbours, by global rank, and waits for them to call this too.

    Pass None at an open end. For an interleaved schedule the stages form a ring.
    `stage` is this rank's place in the pipeline, for records and errors. The options are those
    of shm_tensor.connect().
    """
    store, rank = resolve_store(store, rank, max(prev_rank or 0, next_rank or 0))
    stage = None if stage is None else whole_number("stage", stage)
    pipeline = Pipeline(open_peers(store, rank, name=name, **options), prev_rank, next_rank, stage)
    try:
        for channel in pipeline.channels.values():
            channel.wait_connected()
    except BaseException as error:
        pipeline.__exit__(type(error), error, None)
        raise
    return pipeline
