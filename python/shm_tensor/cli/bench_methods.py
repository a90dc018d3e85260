"""The ways of moving a tensor that shm-tensor bench compares. Each is one round trip."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._native.extension import _C
from .._native.stamp import read_stamp
from ..channel import Channel
from ..errors import ShmTensorError
from .ranks import STEP_SECONDS, Rank

Step = Callable[[], object]


def _round_trip(rank: Rank, send: Step, receive: Step) -> Step:
    first, second = (send, receive) if rank.leads else (receive, send)

    def on_cpu() -> None:
        first()
        second()

    def on_gpu() -> None:
        on_cpu()
        torch.cuda.current_stream().synchronize()

    return on_gpu if rank.device.type == "cuda" else on_cpu


def round_trips(
    rank: Rank, size: int, plain: Channel, verified: Channel, nccl: dist.ProcessGroup | None
) -> dict[str, Step]:
    tensor = torch.ones(size, dtype=torch.uint8, device=rank.device)
    out = torch.zeros_like(tensor)
    host = tensor.cpu().pin_memory() if tensor.is_cuda else tensor
    host_out = out.cpu().pin_memory() if tensor.is_cuda else out

    def gloo_send() -> None:
        dist.send(host.copy_(tensor) if tensor.is_cuda else host, rank.peer)

    def gloo_receive() -> None:
        dist.recv(host_out, rank.peer)
        if out.is_cuda:
            out.copy_(host_out)

    ways: dict[str, tuple[Step, Step]] = {
        "recv": (lambda: plain.send(tensor), plain.recv),
        "recv_out": (lambda: plain.send(tensor), lambda: plain.recv(out=out)),
        "pool": (lambda: plain.send(plain.empty((size,), torch.uint8, rank.device)), plain.recv),
        "verify": (lambda: verified.send(tensor), verified.recv),
        "gloo": (gloo_send, gloo_receive),
    }
    if rank.queues:
        to_peer, from_peer = rank.queues
        ways["queue"] = (
            lambda: to_peer.put(tensor.clone()),
            lambda: out.copy_(from_peer.get(timeout=STEP_SECONDS)),
        )
    if nccl is not None:
        ways["nccl"] = (
            lambda: dist.send(tensor, rank.peer, nccl),
            lambda: dist.recv(out, rank.peer, nccl),
        )
    steps = {name: _round_trip(rank, *way) for name, way in ways.items()}
    # Two copies, as a round trip is two transfers. The peer idles meanwhile.
    steps["copy"] = _round_trip(rank, lambda: out.copy_(tensor), lambda: out.copy_(tensor))
    return steps


def isend_host_seconds(rank: Rank, channel: Channel) -> list[float]:
    tensor = torch.ones(16 << 20, dtype=torch.uint8, device=rank.device)
    samples = []
    for _ in range(200):
        began = time.perf_counter()
        work = channel.isend(tensor)
        samples.append(time.perf_counter() - began)
        channel.recv()
        work.wait()
        torch.cuda.synchronize()
    return samples


def kernel_share_of_copy(device: torch.device, repeats: int) -> float | None:
    """Returns the checksum kernel's bandwidth as a share of a device copy's, at 256 MiB."""
    if not read_stamp()["cuda"]["enabled"]:
        return None
    source = torch.ones(256 << 20, dtype=torch.uint8, device=device)
    target, total = torch.empty_like(source), torch.zeros(1, dtype=torch.int64, device=device)
    stream = torch.cuda.current_stream().cuda_stream

    def launch() -> None:
        addresses = (target.data_ptr(), source.data_ptr())
        if code := _C.launch_copy_checksum(*addresses, source.nbytes, total.data_ptr(), stream):
            cause = f"the checksum kernel failed with CUDA error {code}"
            raise ShmTensorError(cause, "Run shm-tensor doctor")

    def seconds(step: Step) -> float:
        step()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    return seconds(lambda: target.copy_(source)) / seconds(launch)
