"""One direction's slots on one stage, through one iteration after another."""

import functools
from collections import deque
from collections.abc import Callable

import torch

from .._connect.options import whole_number
from .._native.work import Work
from ..pipeline import Direction, Pipeline
from .slots import Slots


class Lane:
    """A slot is a microbatch of the Pipeline, whose order keeps iterations apart."""

    def __init__(
        self,
        pipeline: Pipeline,
        direction: Direction,
        slots: Slots,
        numel: int,
        *,
        sends_across_wrap: bool,
        receives_across_wrap: bool,
    ) -> None:
        self._pipeline = pipeline
        self._direction = direction
        self._total = slots.total
        self._numel = numel
        self._arrivals = slots.arrivals(wraps=sends_across_wrap)
        # Bound ahead of time, because the caller polls in a tight loop.
        self._polls: dict[int, Callable[[], torch.Tensor | None]] = {}
        for k in slots.arrivals(wraps=receives_across_wrap).values():
            channel, tag = pipeline._source(direction, k)
            self._polls[k] = functools.partial(channel.try_recv, tag)
        self._sends: deque[Work[None]] = deque()
        self._put: set[int] = set()
        # A slot gives one tensor an iteration, even if a quick neighbour has sent the next one's.
        self._awaited = dict(self._polls)
        self._collected: dict[int, torch.Tensor] = {}

    @property
    def sends_per_iteration(self) -> int:
        return len(self._arrivals)

    @property
    def receives_per_iteration(self) -> int:
        return len(self._polls)

    @property
    def received(self) -> int:
        return len(self._polls) - len(self._awaited)

    def sent(self) -> int:
        """How many of this iteration's tensors have left. Raises if one has failed."""
        while self._sends and self._sends[0].is_completed():
            self._sends.popleft().wait()
        return len(self._put) - len(self._sends)

    def put(self, k: int, tensor: torch.Tensor) -> None:
        k = self._checked(k)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a tensor, not {type(tensor).__name__}")
        if tensor.numel() != self._numel:
            raise ValueError(
                f"the tensor has {tensor.numel()} elements, but numel is {self._numel}"
            )
        if k not in self._arrivals:
            raise ValueError(
                f"{self._direction} slot k={k} is in the final chunk, which ends on this stage"
            )
        if k in self._put:
            raise ValueError(
                f"{self._direction} slot k={k} has been put already in this iteration. End one "
                "with join_threads(), or in the pre_alloc module with check_send_finish()"
            )
        self._sends.append(self._pipeline.isend(self._direction, self._arrivals[k], tensor))
        self._put.add(k)
        self.sent()

    def get(self, k: int) -> torch.Tensor | None:
        poll = self._awaited.get(k)
        if poll is None:
            tensor = self._collected.pop(k if k in self._polls else self._checked(k), None)
        elif (tensor := poll()) is not None:
            del self._awaited[k]
        if tensor is None:
            return None
        # Detached, because Megatron refuses to free a tensor that is a view.
        leaf = tensor.view(-1).detach()
        return leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex())

    def collect(self, count: int) -> None:
        """Takes in what has arrived, up to `count` in this iteration, and keeps it for get()."""
        for k, poll in list(self._awaited.items()):
            if self.received < count and (tensor := poll()) is not None:
                del self._awaited[k]
                self._collected[k] = tensor

    def reopen_for_sending(self) -> None:
        self._put.clear()

    def reopen_for_receiving(self) -> None:
        self._awaited = dict(self._polls)
        self._collected.clear()

    def _checked(self, k: int) -> int:
        return whole_number("k", k, 0, self._total - 1)
