"""A process group's channels, which the native backend opens and closes through Python."""

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants

from .._connect.endings import report_lost_sends
from .._connect.options import resolve_settings
from .._native.extension import _C
from .._settings import set_up_logging
from ..channel import open_peers
from . import NAME
from .collectives import create_gloo
from .watcher import Watcher

_PROBE_TAG = 2**31 - 1


def _is_gone(gloo: Any, ranks: Sequence[int], peer: int) -> bool:
    """Whether gloo has lost its connection to this global rank, and so refuses a receive."""
    if os.environ.get("TORCH_GLOO_LAZY_INIT"):
        return False  # There may be no connection yet, and gloo would wait for one.
    try:
        gloo.recv([torch.empty(1, device="cpu")], ranks.index(peer), _PROBE_TAG)
    except RuntimeError:
        return True
    return False


class Group:
    """One process group's channels. `ranks` are global; the methods take ranks in the group."""

    def __init__(
        self, store: dist.Store, ranks: Sequence[int], timeout: timedelta, gloo: Any, nccl: Any
    ) -> None:
        set_up_logging()
        self.ranks = ranks
        self.gloo, self.nccl = gloo, nccl
        self._own = ranks[gloo.rank()]
        self._pid = os.getpid()
        # SHM_TENSOR_TIMEOUT should win over torch's default, which looks like any other argument.
        is_default = timeout in (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
        settings = resolve_settings(
            {} if is_default else {"timeout": timeout}, {"timeout": timeout}
        )
        self.native = native = _C.Peers(ranks, gloo.rank(), settings["timeout"])
        self._store = store
        self._peers = open_peers(
            store,
            self._own,
            lambda peer, channel: native.add(ranks.index(peer), channel._end),
            name=NAME,
            label="process group pair",
            pool_grows=True,
            may_be_self=True,
            peer_is_gone=partial(_is_gone, gloo, ranks),
            if_absent="Check that it gets there, or pass a longer timeout",
            **settings,
        )

    @property
    def collectives(self) -> Any:
        return self.nccl or self.gloo

    def open(self, rank: int) -> None:
        self._peers[self.ranks[rank]]

    def watch(self) -> None:
        others = [rank for rank in self.ranks if rank != self._own]
        Watcher(self._store, self.native, self._peers, others, self._own).start()

    def set_timeout(self, milliseconds: float) -> None:
        self.native.set_timeout(milliseconds / 1000)
        for backend in filter(None, (self.gloo, self.nccl)):
            backend._set_default_timeout(timedelta(milliseconds=milliseconds))

    def split(
        self, store: dist.Store, timeout: timedelta, nccl: Any, members: Sequence[int]
    ) -> _C.Backend | None:
        ranks = [self.ranks[member] for member in members]
        if self._own not in ranks:
            return None
        return create_backend(store, ranks, ranks.index(self._own), timeout, nccl)

    def merge(
        self, store: dist.Store, timeout: timedelta, nccl: Any, rank_and_size: Sequence[int]
    ) -> _C.Backend:
        rank, size = rank_and_size
        return create_backend(store, range(size), rank, timeout, nccl)

    def close(self) -> None:
        """Closes the channels. Raising for a lost send would leave torch's tables half cleared."""
        if os.getpid() == self._pid:
            self.native.fail("the process group has been destroyed")
            with report_lost_sends():
                self._peers.close()

    def shutdown(self) -> None:
        try:
            self.close()
        finally:
            self._end_collectives("shutdown")

    def abort(self) -> None:
        self.native.fail("the process group has been destroyed")
        for channel in self._peers.retire():
            channel._connector.abort()
        self._end_collectives("abort")

    def _end_collectives(self, method: str) -> None:
        for backend in filter(None, (self.nccl, self.gloo)):
            with contextlib.suppress(AttributeError):  # Older torch has it only for NCCL.
                getattr(backend, method)()


def create_backend(
    store: dist.Store,
    ranks: Sequence[int],
    rank: int,
    timeout: timedelta,
    nccl: Any,
    options: object = None,
) -> _C.Backend:
    gloo = create_gloo(store, rank, len(ranks), timeout, options)
    group = Group(store, ranks, timeout, gloo, nccl)
    return _C.Backend(gloo, nccl, group.native, group)
