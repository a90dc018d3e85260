"""The pipeline's channels, which live as long as the process groups that use them."""

import contextlib
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._settings import log
from ..channel import Channel, open_peers, resolve_store
from ..errors import ShmTensorError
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


def hop(peer: int) -> Channel:
    """Returns the channel to a global rank, opening it on first use."""
    with _lock:
        if peer not in _open:
            store, rank = resolve_store(None, None, 0)
            names = {"name": "megatron", "label": "pipeline hop"}
            channel = open_peers(store, rank, defaults=_world_timeout(), **names, **options)[peer]
            if not _open:
                _channels.clear()
            _open[peer], _channels[peer] = _Hop(channel), channel
        return _open[peer].channel


def tie_to_group(peer: int, group: object) -> None:
    """Records that `group` uses the hop to `peer`. A hop closes with the last such group."""
    with _lock:
        if peer in _open:
            _open[peer].groups.add(name_of(group))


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
    try:
        channel.__exit__(None if failure is None else type(failure), failure, None)
    except ShmTensorError as error:
        # Raising would leave torch's tables half cleared, and no later init could succeed.
        log.warning("shm_tensor: closing a pipeline hop: %s", error)


def _world_timeout() -> dict[str, timedelta]:
    """Returns the group's timeout as a default, so that --distributed-timeout-minutes applies."""
    world: Any = dist.group.WORLD
    for device in ("cuda", "cpu"):
        with contextlib.suppress(RuntimeError, AttributeError):
            return {"timeout": world._get_backend(torch.device(device)).options._timeout}
    return {}
