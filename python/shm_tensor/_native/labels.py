"""Labels, which say in records and errors what a tensor is to a pipeline schedule."""

import functools

from .extension import _C


@functools.lru_cache(maxsize=4096)
def make_label(
    *,
    is_forward: bool,
    stage: int | None,
    microbatch: int | None,
    chunk: int | None = None,
    is_shape: bool = False,
) -> int:
    """Returns the label, packed into a number. What is None is left out."""
    numbers = (-1 if number is None else number for number in (stage, chunk, microbatch))
    return _C.make_label(is_forward, is_shape, *numbers)
