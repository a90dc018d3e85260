"""The transfers of one direction, forward or backward, on one stage."""

from collections import deque
from functools import partial

import torch

from .._connect.options import whole_number
from .._native.extension import _C
from ..channel import Channel, Work
from ..pipeline import Direction
from .slots import Slots
from .stalls import StallWatch


def check_capacity(what: str, elements: int, numel: int) -> None:
    """Raises if `elements` exceeds numel. Fewer are fine: sequence parallelism sends fewer."""
    if elements > numel:
        raise ValueError(
            f"{what} has {elements} elements, but numel is {numel}. Give init_shared_memory the "
            "size of the largest tensor"
        )


class Lane:
    """Sends and receives the slots of one direction on one stage.

    Each slot has a tag. Messages with one tag keep their order, which keeps iterations apart.
    """

    def __init__(
        self,
        direction: Direction,
        slots: Slots,
        numel: int,
        watch: StallWatch,
        *,
        stage: int,
        source: Channel | None,
        destination: Channel | None,
        wraps: tuple[bool, bool],
    ) -> None:
        """`wraps` says whether its sends, and its receives, pass between the two end stages."""
        self._direction = direction
        self._total = slots.total
        self._numel = numel
        self._source = source
        self._destination = destination
        self._watch = watch
        label = partial(slots.label, is_forward=direction == "forward", stage=stage)
        # With two stages, both directions share a channel.
        first_tag = slots.total if direction == "backward" else 0
        sent, received = (slots.arrivals(wraps=way) for way in wraps)
        self._send_tags = {k: label(first_tag + arrival, k) for k, arrival in sent.items()}
        self._receive_tags = {k: label(first_tag + k, k) for k in received.values()}
        # Forward slots must be returned in order within a chunk: the caller pairs each tensor with
        # the chunk's next training labels. Gradients need none, so backward slots have no order.
        self._predecessors = slots.predecessors() if direction == "forward" else {}
        self._sends: deque[Work[None]] = deque()
        self._put: set[int] = set()
        # Each slot is received once per iteration, even if the neighbour has already sent the next.
        self._awaited = dict(self._receive_tags)
        self._collected: dict[int, torch.Tensor] = {}
        self._given: set[int] = set()

    @property
    def sends_per_iteration(self) -> int:
        return len(self._send_tags)

    @property
    def receives_per_iteration(self) -> int:
        return len(self._receive_tags)

    @property
    def received(self) -> int:
        return len(self._receive_tags) - len(self._awaited)

    def first_awaited(self) -> str:
        """Describes the lowest slot that has yet to arrive."""
        k = min(self._awaited)
        return f"slot k={k}, {_C.describe_subject(self._awaited[k])}"

    def sent(self) -> int:
        """Returns how many of this iteration's tensors have left. Raises if one has failed."""
        while self._sends and self._sends[0].is_completed():
            self._sends.popleft().wait()
            self._watch.note_progress()
        return len(self._put) - len(self._sends)

    def put(self, k: int, tensor: torch.Tensor) -> None:
        k = self._checked(k)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a tensor, not {type(tensor).__name__}")
        check_capacity("the tensor", tensor.numel(), self._numel)
        if self._destination is None or k not in self._send_tags:
            raise ValueError(
                f"{self._direction} slot k={k} is in the final chunk, which ends on this stage"
            )
        if k in self._put:
            raise ValueError(
                f"{self._direction} slot k={k} has been put already in this iteration. End one "
                "with join_threads(), or in the pre_alloc module with check_send_finish()"
            )
        self._sends.append(self._destination.isend(tensor, self._send_tags[k]))
        self._watch.note_progress()
        self._put.add(k)
        self.sent()

    def get(self, k: int) -> torch.Tensor | None:
        """Returns slot k if it has arrived and its turn has come, and otherwise None."""
        if k not in self._receive_tags:
            k = self._checked(k)
        if k in self._predecessors and self._predecessors[k] not in self._given:
            return None
        tensor = self._poll(k) if k in self._awaited else self._collected.pop(k, None)
        if tensor is None:
            if k in self._awaited:
                self._watch.note_wait("a tensor")
            return None
        self._given.add(k)
        # Detached, because Megatron refuses to free a tensor that is a view.
        leaf = tensor.view(-1).detach()
        return leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex())

    def collect(self, count: int) -> None:
        """Receives what has arrived, up to `count` in this iteration, and keeps it for get()."""
        for k in list(self._awaited):
            if self.received < count and (tensor := self._poll(k)) is not None:
                self._collected[k] = tensor

    def reopen_for_sending(self) -> None:
        self._put.clear()

    def reopen_for_receiving(self) -> None:
        self._awaited = dict(self._receive_tags)
        self._collected.clear()
        self._given.clear()
        self._watch.note_progress()

    def _poll(self, k: int) -> torch.Tensor | None:
        assert self._source is not None  # Without a source, no slot is awaited.
        tensor = self._source.try_recv(self._awaited[k])
        if tensor is not None:
            del self._awaited[k]
            self._watch.note_progress()
        return tensor

    def _checked(self, k: int) -> int:
        return whole_number("k", k, 0, self._total - 1)
