"""Reports the end of a process group, for which torch has no callback.

Destroy and abort both pass through one of two private functions. Wrapping those also catches
callers that have imported the public ones by name.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d

from ..errors import ShmTensorError

Listener = Callable[[str | None, BaseException | None], None]
"""Takes the group's name, or None for all groups, and the failure under way, if any."""


@functools.cache
def after_group_ends(listener: Listener) -> None:
    """Calls `listener` whenever a group is destroyed or aborted, or the default one replaced."""
    _wrap("_update_default_pg", lambda _, failure: listener(None, failure))
    _wrap("_unregister_process_group", listener)


def name_of(group: Any) -> str | None:
    """Returns the name that a listener will get for this group, or None if it has none."""
    return None if isinstance(group, list) else distributed_c10d._world.pg_names.get(group)


def _wrap(name: str, after: Callable[[Any, BaseException | None], None]) -> None:
    original = getattr(distributed_c10d, name, None)
    if original is None:
        raise ShmTensorError(
            f"torch {torch.__version__} has no {name}, by which the pipeline's channels close "
            "with their process group",
            "Use torch 2.4 to 2.14",
        )

    def wrapper(group: Any) -> None:
        original(group)
        failure = sys.exc_info()[1]
        if sys._getframe(1).f_code.co_name == "_abort_process_group":
            failure = ShmTensorError("the process group was aborted")
        after(group, failure)

    setattr(distributed_c10d, name, functools.update_wrapper(wrapper, original))
