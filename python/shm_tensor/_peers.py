"""A rank's channels to several peers, each opened on first use."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ._options import Options
from .channel import Channel


class Peers:
    """Opening never waits for the peer, so no order of sends and receives can deadlock on it."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        options: dict[str, Any],
        on_open: Callable[[int, Channel], None] = lambda peer, channel: None,
    ) -> None:
        self.channels: dict[int, Channel] = {}
        self._store = store
        self._rank = rank
        self._options = options
        self._on_open = on_open
        self._lock = threading.Lock()

    def __getitem__(self, peer: int) -> Channel:
        with self._lock:
            if peer not in self.channels:
                options = Options.checked(self._rank, peer, in_background=True, **self._options)
                self.channels[peer] = Channel(self._store, options)
                self._on_open(peer, self.channels[peer])
            return self.channels[peer]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes them all, even if one raises.
            for channel in self.channels.values():
                stack.callback(channel.close)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """As with NCCL and gloo, the two ranks need agree only on the number of elements."""
    return tensor.detach().reshape(-1)


def flat_destination(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        raise ValueError("the tensor to receive into must be contiguous")
    return flat(tensor)
