"""A process group's sends and receives, which the native backend delegates to Python."""

import contextlib
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants

from .._connect.options import resolve_settings
from .._native.extension import _C
from .._native.tensors import contiguous_destination, flat
from .._settings import log, set_up_logging
from ..channel import open_peers
from ..errors import ShmTensorError
from . import NAME
from .any_source import AnyReceive, AnySource
from .collectives import create_gloo
from .transfer import Transfer

_PROBE_TAG = 2**31 - 1


class _AnyTransfer(Transfer):
    __slots__ = ("_ranks",)

    def __init__(
        self, post: Callable[[], AnyReceive], seconds: float, ranks: Sequence[int]
    ) -> None:
        super().__init__(post, seconds, source=-1)
        self._ranks = ranks

    def source_rank(self) -> int:
        peer = self._work.claim.source(0) if isinstance(self._work, AnyReceive) else None
        return -1 if peer is None else self._ranks.index(peer)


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
        self._any_source = AnySource(store, NAME, ranks, self._own, settings["timeout"])
        self.peers = open_peers(
            store,
            self._own,
            self._any_source.add_channel,
            name=NAME,
            label="process group pair",
            pool_grows=True,
            may_be_self=True,
            peer_is_gone=partial(_is_gone, gloo, ranks),
            **settings,
        )

    @property
    def collectives(self) -> Any:
        return self.nccl or self.gloo

    def send(self, tensor: torch.Tensor, tag: int, peer: int) -> Transfer:
        post = partial(self.peers[self._global_rank(peer)]._isend, flat(tensor), tag)
        return Transfer(post, self._any_source.seconds, None)

    def recv(self, tensor: torch.Tensor, tag: int, peer: int) -> Transfer:
        channel = self.peers[self._global_rank(peer)]
        post = partial(channel._irecv_bytes, tag, contiguous_destination(tensor))
        return Transfer(post, self._any_source.seconds, peer)

    def recv_from_any(self, tensor: torch.Tensor, tag: int) -> Transfer:
        post = partial(
            self._any_source.post, tag, contiguous_destination(tensor), self.peers.__getitem__
        )
        return _AnyTransfer(post, self._any_source.seconds, self.ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._any_source.seconds = timeout.total_seconds()
        for backend in filter(None, (self.gloo, self.nccl)):
            backend._set_default_timeout(timeout)

    def split(
        self, store: dist.Store, timeout: timedelta, nccl: Any, members: Sequence[int]
    ) -> _C.Backend | None:
        ranks = [self._global_rank(member) for member in members]
        if self._own not in ranks:
            return None
        return create_backend(store, ranks, ranks.index(self._own), timeout, nccl)

    def merge(
        self, store: dist.Store, timeout: timedelta, nccl: Any, rank: int, size: int
    ) -> _C.Backend:
        return create_backend(store, range(size), rank, timeout, nccl)

    def close(self) -> None:
        """Closes the channels. As on gloo, a send that is never received is no error here."""
        if os.getpid() != self._pid:
            return
        self._any_source.close()
        try:
            self.peers.close()
        except ShmTensorError as error:
            log.warning("shm_tensor: %s", error)

    def shutdown(self) -> None:
        try:
            self.close()
        finally:
            self._end_collectives("shutdown")

    def abort(self) -> None:
        self._any_source.close()
        for channel in self.peers.retire():
            channel._abort()
        self._end_collectives("abort")

    def _end_collectives(self, method: str) -> None:
        for backend in filter(None, (self.nccl, self.gloo)):
            with contextlib.suppress(AttributeError):  # Older torch has it only for NCCL.
                getattr(backend, method)()

    def _global_rank(self, rank: int) -> int:
        if not 0 <= rank < len(self.ranks):
            raise ValueError(f"there is no rank {rank} in a group of {len(self.ranks)}")
        return self.ranks[rank]


def create_backend(
    store: dist.Store,
    ranks: Sequence[int],
    rank: int,
    timeout: timedelta,
    nccl: Any,
    options: object = None,
) -> _C.Backend:
    gloo = create_gloo(store, rank, len(ranks), timeout, options)
    return _C.Backend(gloo, nccl, Group(store, ranks, timeout, gloo, nccl))
