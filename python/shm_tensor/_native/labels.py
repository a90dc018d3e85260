"""Labels, which say in records and errors what a tensor is to a pipeline schedule."""

import functools

from .extension import _C


class LabelledTag(int):
    """A tag that carries a label. A channel takes it wherever it takes a tag."""

    _subject: bytes


@functools.lru_cache(maxsize=4096)
def labelled(
    tag: int,
    *,
    is_forward: bool,
    stage: int | None,
    microbatch: int | None,
    chunk: int | None = None,
    is_shape: bool = False,
    microbatches: int = 0,
    is_forward_only: bool = False,
) -> LabelledTag:
    """Returns the tag with a label. What is None is left out.

    If both ranks give `microbatches`, a receive refuses a tensor from another kind of step.
    """
    numbers = (-1 if number is None else number for number in (stage, chunk, microbatch))
    made = LabelledTag(tag)
    made._subject = _C.pack_subject(is_forward, is_shape, *numbers, microbatches, is_forward_only)
    return made
