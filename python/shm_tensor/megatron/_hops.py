"""The pipeline's channels, which live as long as the process groups that use them."""

import contextlib
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._connect.endings import report_lost_sends
from .._settings import read_variable
from ..channel import Channel, open_peers, resolve_store
from ._group_ends import after_group_ends, name_of


@dataclass
class _Hop:
    """The channel to one neighbour, and the process groups that use it.

    Groups share it, because up to 0.16 Megatron never destroys its groups.
    """

    channel: Channel
    # The groups' names. None stands for a group that ends only with the world.
    groups: set[str | None] = field(default_factory=set)


options: dict[str, Any] = {}
"""The settings for hops that are yet to open."""

_lock = threading.RLock()
_open: dict[int, _Hop] = {}
# Every hop's channel. Closed ones stay, for their stats, until a hop opens when none is open.
_channels: dict[int, Channel] = {}


def hop(peer: int, group: object) -> Channel:
    """Returns the channel to a global rank, opening it on first use.

    It closes with the last process group that has used it.
    """
    with _lock:
        if peer not in _open:
            store, rank = resolve_store(None, None, 0)
            timeout = _group_timeout(group)
            channel = open_peers(
                store,
                rank,
                name="megatron",
                label="pipeline hop",
                if_absent="Check that it gets there, and that it too was started with `-m "
                "shm_tensor.megatron` or calls enable()",
                defaults={"timeout": timeout} if timeout else {},
                **options,
            )[peer]
            if not _open:
                _channels.clear()
            _open[peer], _channels[peer] = _Hop(channel), channel
        _open[peer].groups.add(name_of(group))
        return _open[peer].channel


def channels() -> dict[int, Channel]:
    """Returns the channels that the pipeline has opened so far, by the neighbour's global rank."""
    return dict(_channels)


def close_with_their_groups() -> None:
    after_group_ends(_close_unused)


def _close_unused(group: str | None, failure: BaseException | None) -> None:
    """Closes the hops that only `group` still used, or all for None."""
    with _lock:
        unused = [peer for peer, one in _open.items() if group is None or one.groups == {group}]
        closing = [_open.pop(peer).channel for peer in unused]
        for one in _open.values():
            one.groups.discard(group)
    with contextlib.ExitStack() as stack:  # Closes them all, even after an interrupt.
        for channel in closing:
            stack.callback(_close, channel, failure)


def _close(channel: Channel, failure: BaseException | None) -> None:
    """Closes a channel. After a failure, pending sends get only a moment to leave."""
    # Raising would leave torch's tables half cleared, and no later init could succeed.
    with report_lost_sends():
        channel.__exit__(None if failure is None else type(failure), failure, None)


def current_timeout(group: object) -> timedelta | None:
    """Returns the timeout for a wait, or None if the user has set one for the hops.

    Megatron shortens its groups' timeouts after the first iteration.
    """
    is_set = options.get("timeout") is not None or read_variable("SHM_TENSOR_TIMEOUT", bool)
    return None if is_set else _group_timeout(group)


def _group_timeout(group: object) -> timedelta | None:
    chosen: Any = group if isinstance(group, dist.ProcessGroup) else dist.group.WORLD
    for device in ("cuda", "cpu"):
        with contextlib.suppress(RuntimeError, AttributeError):
            timeout: timedelta = chosen._get_backend(torch.device(device)).options._timeout
            return timeout
    return None
