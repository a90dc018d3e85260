"""Opens channels to the ranks that begin to connect, while a receive from any source is pending."""

import atexit
import threading
import time
import weakref
from collections.abc import Sequence

import torch.distributed as dist

from .._connect.peers import Peers
from .._connect.rendezvous import is_calling
from .._connect.store import KeySpace
from .._native.extension import _C
from ..channel import Channel
from ..errors import PeerLost, ShmTensorError
from . import NAME

_running: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


class Watcher(threading.Thread):
    """The thread that watches the store for one group. `others` and `own` are global ranks."""

    def __init__(
        self,
        store: dist.Store,
        native: _C.Peers,
        peers: Peers[Channel],
        others: Sequence[int],
        own: int,
    ) -> None:
        super().__init__(name="shm_tensor any", daemon=True)
        self._store, self._native, self._peers = store, native, peers
        self._others, self._own = others, own
        _running.add(self)

    def run(self) -> None:
        try:
            keys, pause = KeySpace(self._store), 0.001
            keys.use_own_connection(60)
            while self._native.keep_watching():
                began = time.monotonic()
                for peer in self._others:
                    if peer not in self._peers.channels and is_calling(keys, NAME, peer, self._own):
                        self._peers[peer]
                # Spend at most a tenth of the time on the store, however large the group is.
                time.sleep(pause := max(min(pause * 1.5, 0.02), 10 * (time.monotonic() - began)))
        except PeerLost:
            pass  # Without the store no new rank can connect, but connected ones can still send.
        except ShmTensorError as error:
            self._native.fail(str(error))


@atexit.register
def _stop_watchers() -> None:
    for watcher in list(_running):
        if watcher.is_alive():
            watcher._native.fail("the program is ending")
            watcher.join(1)
