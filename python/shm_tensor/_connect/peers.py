"""A rank's channels to several peers, each opened on first use."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from ..errors import ShmTensorError


class _Closable(Protocol):
    def close(self) -> None: ...


_Channel = TypeVar("_Channel", bound=_Closable)


class Peers(Generic[_Channel]):
    """Channels by peer rank. Opening one never waits for the peer, so it cannot deadlock."""

    def __init__(self, open_channel: Callable[[int], _Channel]) -> None:
        self.channels: dict[int, _Channel] = {}
        self._open_channel = open_channel
        self._lock = threading.RLock()
        self._is_retired = False

    def __getitem__(self, peer: int) -> _Channel:
        if peer not in self.channels:
            with self._lock:
                if self._is_retired:
                    raise ShmTensorError("the channels are closed", "Connect again")
                if peer not in self.channels:
                    self.channels[peer] = self._open_channel(peer)
        return self.channels[peer]

    def retire(self) -> list[_Channel]:
        """Stops opening channels, and returns the open ones for the caller to close."""
        with self._lock:
            self._is_retired = True
            return list(self.channels.values())

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes them all, even if one raises.
            for channel in self.retire():
                stack.callback(channel.close)
