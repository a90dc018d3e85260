"""MegatronApp's numbering of a step's tensors."""

from dataclasses import dataclass

from .._connect.options import whole_number
from .._native.labels import labelled


@dataclass(frozen=True)
class Slots:
    """Maps slots to chunks. With P stages and V chunks, slot k is in chunk k % (P V) // P.

    Backward slots count chunks from the last, so one rule serves both directions.
    """

    total: int
    chunks: int
    stages: int

    @classmethod
    def checked(cls, total: int, chunks: int, stages: int) -> "Slots":
        slots = cls(
            whole_number("total_num_microbatches", total, 1),
            whole_number("num_model_chunks", chunks, 1),
            whole_number("pipeline_parallel_size", stages, 1),
        )
        if slots.chunks > 1 and slots.total % (slots.chunks * slots.stages):
            raise ValueError(
                f"total_num_microbatches ({total}) must be a multiple of num_model_chunks "
                f"({chunks}) times pipeline_parallel_size ({stages})"
            )
        return slots

    def label(self, tag: int, k: int, *, is_forward: bool, stage: int) -> int:
        """Returns the tag with slot k's label, for records and errors."""
        group, place = divmod(k, self.stages * self.chunks)
        turn, offset = divmod(place, self.stages)
        chunk = turn if is_forward else self.chunks - 1 - turn
        return labelled(
            tag,
            is_forward=is_forward,
            stage=stage,
            microbatch=group * self.stages + offset,
            chunk=chunk if self.chunks > 1 else None,
            microbatches=self.total // self.chunks,
        )

    def arrivals(self, *, wraps: bool) -> dict[int, int]:
        """Maps each slot that is sent over a hop to the slot in which it arrives.

        The hop that `wraps`, between the last stage and the first, leads into the next chunk.
        """
        if not wraps:
            return {k: k for k in range(self.total)}
        group = self.stages * self.chunks
        return {k: k + self.stages for k in range(self.total) if k % group < group - self.stages}

    def predecessors(self) -> dict[int, int]:
        """Maps each slot to the one before it in its chunk. A chunk's first slot is left out."""
        other_chunks = self.stages * (self.chunks - 1)
        before = {k: k - 1 - (0 if k % self.stages else other_chunks) for k in range(self.total)}
        return {k: earlier for k, earlier in before.items() if earlier >= 0}
