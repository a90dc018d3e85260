"""The state behind each of MegatronApp's two modules."""

import ipaddress
import re
from collections.abc import Sequence
from functools import partial

import torch

from .._connect.options import resolve_settings, whole_number
from .._connect.peers import Peers
from ..channel import Channel, open_peers, resolve_store
from ..errors import ShmTensorError
from .lane import Lane
from .slots import Slots
from .stalls import StallWatch

NodeIps = Sequence[str] | str | None


def _own_ip(node_ips: NodeIps, rank: int) -> str | None:
    if node_ips is None:
        return None
    text = node_ips if isinstance(node_ips, str) else " ".join(node_ips)
    addresses = re.findall(r"[^\s,;'\"\[\]]+", text)
    if not addresses:
        return None
    if rank >= len(addresses):
        raise ValueError(
            f"node_ips needs one address for each global rank, but has {len(addresses)}, and "
            f"this is rank {rank}"
        )
    try:
        return str(ipaddress.ip_address(addresses[rank]))
    except ValueError:
        raise ValueError(f"node_ips[{rank}] is {addresses[rank]!r}, not an IP address") from None


class Stage:
    """One pipeline stage. Its public methods have the names and arguments of the modules' own."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._slots: Slots | None = None
        self._peers: Peers[Channel] | None = None
        self._lanes: tuple[Lane, Lane] | None = None

    def configure(
        self, numel: int, rank: int, slots: Slots, node_ips: NodeIps, **defaults: object
    ) -> None:
        """Checks and keeps the settings. The SHM_TENSOR_* variables win over `defaults`."""
        numel, rank = whole_number("numel", numel, 1), whole_number("rank", rank)
        ip, settings = _own_ip(node_ips, rank), resolve_settings({}, defaults)
        self.shut_down()
        self.numel, self._rank, self._slots = numel, rank, slots
        self._ip, self._settings = ip, settings

    @property
    def timeout(self) -> float:
        return float(self._settings["timeout"])

    @property
    def lanes(self) -> tuple[Lane, Lane]:
        """The forward lane and the backward lane."""
        if self._lanes is None:
            raise self._too_early()
        return self._lanes

    def init_forward_rdma(
        self, numel: int, rank: int, next_rank: int, prev_rank: int, pipeline_rank: int
    ) -> None:
        """Starts connecting to both neighbours."""
        if self._slots is None:
            raise self._too_early()
        if (numel, rank) != (self.numel, self._rank):
            raise ValueError(
                f"numel={numel} and rank={rank} differ from those given to init_shared_memory: "
                f"{self.numel} and {self._rank}"
            )
        slots = self._slots
        stage = whole_number("pipeline_rank", pipeline_rank, 0, slots.stages - 1)
        if self._lanes is not None:
            return
        is_first, is_last = stage == 0, stage == slots.stages - 1
        is_ring = slots.chunks > 1
        store, rank = resolve_store(None, self._rank, 0)
        peers = open_peers(store, rank, name=self._module, ip=self._ip, **self._settings)
        self._peers = peers
        before = peers[whole_number("prev_rank", prev_rank)] if is_ring or not is_first else None
        after = peers[whole_number("next_rank", next_rank)] if is_ring or not is_last else None
        self.watch = StallWatch(self.timeout, partial(self._describe_awaited, prev_rank, next_rank))
        lane = partial(Lane, slots=slots, numel=self.numel, watch=self.watch, stage=stage)
        self._lanes = (
            lane("forward", source=before, destination=after, wraps=(is_last, is_first)),
            lane("backward", source=after, destination=before, wraps=(is_first, is_last)),
        )

    def init_backward_rdma(
        self, numel: int, rank: int, next_rank: int, prev_rank: int, pipeline_rank: int
    ) -> None:
        """Waits until both neighbours are connected."""
        self.init_forward_rdma(numel, rank, next_rank, prev_rank, pipeline_rank)
        assert self._peers is not None
        for channel in self._peers.channels.values():
            channel.wait_connected()

    def put_forward_tensor(self, k: int, tensor: torch.Tensor) -> None:
        """Starts sending slot k to the next stage."""
        self.lanes[0].put(k, tensor)

    def put_backward_tensor(self, k: int, tensor: torch.Tensor) -> None:
        """Starts sending slot k to the previous stage."""
        self.lanes[1].put(k, tensor)

    def get_forward_tensor(self, k: int) -> torch.Tensor | None:
        """Returns slot k from the previous stage, flat, or None.

        It is None until it has arrived and the earlier slots of its chunk have been returned.
        """
        return self.lanes[0].get(k)

    def get_backward_tensor(self, k: int) -> torch.Tensor | None:
        """Returns slot k from the next stage, flat, or None if it is not here yet."""
        return self.lanes[1].get(k)

    def shut_down(self) -> None:
        """Finishes pending sends and closes the channels."""
        peers, self._peers, self._lanes = self._peers, None, None
        if peers is not None:
            peers.close()

    def _describe_awaited(self, *sources: int) -> str:
        return "".join(
            f". Rank {source} has yet to send {lane.first_awaited()}"
            for lane, source in zip(self.lanes, sources, strict=True)
            if lane.received < lane.receives_per_iteration
        )

    def _too_early(self) -> ShmTensorError:
        return ShmTensorError(
            f"{self._module} is not initialised",
            "Call init_shared_memory, init_forward_rdma and init_backward_rdma first, in that "
            "order",
        )
