"""Works out which microbatch and chunk each transfer of Megatron's schedules belongs to.

Megatron does not pass them down. But within a step each kind of transfer comes in a known order, so
it is enough to hook the step's start and count.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._native.labels import labelled

MODULE = "megatron.core.pipeline_parallel.schedules"
_SCHEDULES = (
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)


class _Step:
    """The transfers left in one step."""

    def __init__(self, microbatches: int, is_forward_only: bool) -> None:
        self.microbatches, self.is_forward_only = microbatches, is_forward_only
        self.chunks = 1
        self.order: list[tuple[int, int]] = []  # (microbatch, chunk), in forward order, if known.
        self._remaining: dict[tuple[bool, bool, bool], Iterator[tuple[int, int]]] = {}

    def next_of(
        self, is_send: bool, is_forward: bool, is_shape: bool, stage: int, stages: int
    ) -> tuple[int, int] | None:
        key = (is_send, is_forward, is_shape)
        if key not in self._remaining:
            self._remaining[key] = self._transfers(is_send, is_forward, stage, stages)
        return next(self._remaining[key], None)

    def _transfers(
        self, is_send: bool, is_forward: bool, stage: int, stages: int
    ) -> Iterator[tuple[int, int]]:
        # The model's first part has no neighbour before it, and its last none after it.
        open_end = (stages - 1, self.chunks - 1) if is_send == is_forward else (0, 0)
        for microbatch, turn in self.order:
            chunk = turn if is_forward else self.chunks - 1 - turn
            if (stage, chunk) != open_end:
                yield microbatch, chunk


_NO_STEP = _Step(0, False)
_step = _NO_STEP


def next_tag(tag: int, *, is_send: bool, is_forward: bool, is_shape: bool, group: Any) -> int:
    """Returns the tag of the transfer that is about to start, labelled with what is known."""
    stage = microbatch = chunk = None
    with contextlib.suppress(AttributeError):  # Encoder-decoder models pass a list of groups.
        stage, stages = group.rank(), group.size()
        if place := _step.next_of(is_send, is_forward, is_shape, stage, stages):
            microbatch, chunk = place[0], place[1] if _step.chunks > 1 else None
    return labelled(
        tag,
        is_forward=is_forward,
        is_shape=is_shape,
        stage=stage,
        microbatch=microbatch,
        chunk=chunk,
        microbatches=_step.microbatches,
        is_forward_only=_step.is_forward_only,
    )


def watch_schedules() -> None:
    """Wraps the schedules that Megatron has loaded, once."""
    module = sys.modules.get(MODULE)
    for name in _SCHEDULES:
        schedule = getattr(module, name, None)
        if module and schedule and not hasattr(schedule, "_is_watched"):
            setattr(module, name, _watched(module, schedule))


def _watched(module: ModuleType, schedule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(schedule)
    def run(*positional: Any, **arguments: Any) -> Any:
        global _step
        count = int(arguments.get("num_microbatches") or 0)
        outer, _step = _step, _Step(count, bool(arguments.get("forward_only")))
        with contextlib.suppress(Exception):  # A missing label must not fail a step.
            _plan(_step, module, arguments)
        try:
            return schedule(*positional, **arguments)
        finally:
            _step = outer

    vars(run)["_is_watched"] = True
    return run


def _plan(step: _Step, module: ModuleType, arguments: dict[str, Any]) -> None:
    """Fills in the step's order, unless a microbatch may have several tensors."""
    model, count = arguments["model"], step.microbatches
    chunks = model if isinstance(model, list) else [model]
    is_split = module.get_model_type(chunks[0]).name == "encoder_and_decoder"
    if is_split or arguments.get("adjust_tensor_shapes_fn"):
        return
    step.chunks = len(chunks)
    if step.chunks == 1:
        step.order = [(microbatch, 0) for microbatch in range(count)]
    else:
        group_size = module.get_model_config(chunks[0]).microbatch_group_size_per_vp_stage
        step.order = module.get_schedule_table(count, step.chunks, group_size)
