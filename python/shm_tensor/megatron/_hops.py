"""The pipeline's channels, which live as long as the default process group."""

import contextlib
import functools
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .._connect.peers import Peers
from .._settings import log
from ..channel import Channel, open_peers, resolve_store
from ..errors import ShmTensorError

options: dict[str, Any] = {}
"""The settings for hops that are yet to open."""

_lock = threading.Lock()
_peers: Peers[Channel] | None = None
# The latest group's channels. Kept once it has ended, for their stats.
_channels: dict[int, Channel] = {}


def hop(peer: int) -> Channel:
    """Returns the channel to a global rank, opening it on first use."""
    global _peers, _channels
    with _lock:
        if _peers is None:
            store, rank = resolve_store(None, None, 0)
            _peers = open_peers(
                store,
                rank,
                name="megatron",
                label="pipeline hop",
                defaults=_world_timeout(),
                **options,
            )
            _channels = _peers.channels
        return _peers[peer]


def channels() -> dict[int, Channel]:
    """Returns the channels that the pipeline has opened so far, by the neighbour's global rank."""
    return dict(_channels)


def close_with_the_world() -> None:
    """Makes the hops close whenever torch drops or replaces its default process group.

    torch has no callback for that. Destroy and abort both end in one private function, and
    wrapping it also catches callers that have imported them by name.
    """
    original = getattr(distributed_c10d, "_update_default_pg", None)
    if original is None:
        raise ShmTensorError(
            f"torch {torch.__version__} has no _update_default_pg, by which the pipeline's "
            "channels close with the process group",
            "Use torch 2.4 to 2.14",
        )
    if getattr(original, "closes_hops", False):
        return

    @functools.wraps(original)
    def update_default_pg(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        is_abort = sys._getframe(1).f_code.co_name == "_abort_process_group"
        _close(ShmTensorError("the process group was aborted") if is_abort else sys.exc_info()[1])

    vars(update_default_pg)["closes_hops"] = True
    vars(distributed_c10d)["_update_default_pg"] = update_default_pg


def _close(failure: BaseException | None) -> None:
    """Closes every hop. After a failure, pending sends get only a moment to leave."""
    global _peers
    with _lock:
        peers, _peers = _peers, None
    if peers is None:
        return
    try:
        if failure is None or (isinstance(failure, SystemExit) and not failure.code):
            peers.close()
        else:
            for channel in peers.channels.values():
                channel.__exit__(type(failure), failure, None)
    except ShmTensorError as error:
        # Raising would leave torch's tables half cleared, and no later init could succeed.
        log.warning("shm_tensor: closing the pipeline's hops: %s", error)


def _world_timeout() -> dict[str, timedelta]:
    """Returns the group's timeout as a default, so that --distributed-timeout-minutes applies."""
    world: Any = dist.group.WORLD
    for device in ("cuda", "cpu"):
        with contextlib.suppress(RuntimeError, AttributeError):
            return {"timeout": world._get_backend(torch.device(device)).options._timeout}
    return {}
