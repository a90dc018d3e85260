"""The torch.distributed backend "shm_tensor"."""

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._native.tensors import flat, flat_destination
from .._native.work import Work
from ..channel import open_peers
from ..errors import PeerLost, Timeout

BACKEND = "shm_tensor"


class _Works(dist.Work):
    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout or None)  # Zero is torch's "none given".
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


class _AnySourceWork(dist.Work):
    def __init__(self, look: Callable[[], int | None], timeout: timedelta) -> None:
        super().__init__()
        self._look = look
        self._timeout = timeout
        self._source: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = (timeout or self._timeout).total_seconds()
        began = time.monotonic()
        while not self.is_completed():
            waited = time.monotonic() - began
            if waited > seconds:
                raise Timeout(f"timed out after {seconds:g} s: no rank has sent with this tag")
            time.sleep(min(waited / 10, 0.02))
        return True

    def is_completed(self) -> bool:
        if self._source is None:
            self._source = self._look()
        return self._source is not None

    def _source_rank(self) -> int:
        assert self._source is not None
        return self._source


class _DeviceWork(dist.Work):
    """Stands for whatever is queued on a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.synchronize(self._device)
        return True


class ShmTensorGroup(dist.ProcessGroup):
    """Sends and receives go through channels. Collectives reach gloo or NCCL in C++, as usual."""

    def __init__(
        self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._channel_store = store
        self._ranks = ranks
        self._limit = timeout
        self._batch: list[Work[Any]] | None = None
        own = ranks[rank]

        def announce(peer: int) -> None:
            store.set(f"calling/{peer}/{own}", "1")

        self._peers = open_peers(store, own, announce, name=BACKEND, timeout=timeout)
        self._add_collectives(store, rank, len(ranks))

    def _add_collectives(self, store: dist.Store, rank: int, size: int) -> None:
        kinds: Any = dist.ProcessGroup.BackendType
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, self._limit)
        self._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
        if hasattr(self, "_set_default_backend"):
            self._set_default_backend(kinds.GLOO)
        if not torch.cuda.is_available():
            return
        if not dist.is_nccl_available():
            self._register_backend(torch.device("cuda"), kinds.GLOO, gloo)
            return
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._limit
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
        self._register_backend(torch.device("cuda"), kinds.NCCL, nccl)

    def getBackendName(self) -> str:
        return BACKEND

    # Left to the base class, these wait for gloo's queue with the GIL held, and deadlock.
    def allreduce(self, tensors: list[torch.Tensor], *options: Any) -> Any:  # type: ignore[override]
        backend: Any = self._get_backend(tensors[0].device)
        return backend.allreduce(tensors, *options)

    def broadcast(self, tensors: list[torch.Tensor], *options: Any) -> Any:  # type: ignore[override]
        backend: Any = self._get_backend(tensors[0].device)
        return backend.broadcast(tensors, *options)

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> dist.Work:
        channel = self._peers[self._ranks[dstRank]]
        return self._track([channel.isend(flat(tensor), tag) for tensor in tensors])

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> dist.Work:
        channel = self._peers[self._ranks[srcRank]]
        return self._track([channel.irecv(tag, out=flat_destination(tensor)) for tensor in tensors])

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        (out,) = map(flat_destination, tensors)
        own = self._ranks[self.rank()]

        def look() -> int | None:
            lost = []
            for index, peer in enumerate(self._ranks):
                is_open = peer in self._peers.channels
                if not is_open and not self._channel_store.check([f"calling/{own}/{peer}"]):
                    continue
                try:
                    tensor = self._peers[peer].try_recv(tag)
                except PeerLost as error:
                    lost.append(error)
                    continue
                if tensor is None:
                    continue
                if (tensor.dtype, tensor.shape) != (out.dtype, out.shape):
                    raise ValueError(
                        f"rank {peer} sent {tensor.numel()} of {tensor.dtype}, but the tensor to "
                        f"receive into holds {out.numel()} of {out.dtype}"
                    )
                out.copy_(tensor)
                return index
            if lost and len(lost) == len(self._ranks) - 1:
                raise lost[0]
            return None

        return _AnySourceWork(look, self._limit)

    def _track(self, works: Sequence[Work[Any]]) -> dist.Work:
        if self._batch is not None:
            self._batch += works
        return _Works(works)

    # Older torch wraps batch_isend_irecv of CUDA tensors in these, and waits only for the result.
    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._batch = self._batch, None
        return _Works(works) if works else _DeviceWork(device)

    def shutdown(self) -> None:
        try:
            self._peers.close()
        finally:
            with contextlib.suppress(AttributeError):  # Older torch has none.
                super().shutdown()


def _create_group(options: Any, _backend_options: object) -> ShmTensorGroup:
    ranks = options.global_ranks_in_group or range(options.group_size)
    return ShmTensorGroup(options.store, list(ranks), options.group_rank, options.timeout)
