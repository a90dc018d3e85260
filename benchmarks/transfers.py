"""Times each public way to move a tensor, beside Open MPI and gloo.

Run it with `make bench-transfers`. Each rank sends back what it has just received, so the bytes are
new to the receiver's cache each time, as activations are.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import shm_tensor_new_rdma as plain
import shm_tensor_new_rdma_pre_alloc as pre_alloc
import torch
import torch.distributed as dist
from mpi4py import MPI

import shm_tensor
from shm_tensor._settings import parse_size
from shm_tensor.megatron.p2p import _batched_p2p_ops

WORLD = MPI.COMM_WORLD
RANK = WORLD.Get_rank()
PEER = 1 - RANK
MICROBATCHES = 8
Step = Callable[[], object]
Way = tuple[Step, Step]  # a send and a receive


def polled(get: Step) -> Any:
    while (tensor := get()) is None:
        pass
    return tensor


def of_torch(tensor: torch.Tensor, group: Any) -> Way:
    return lambda: dist.send(tensor, PEER, group), lambda: dist.recv(tensor, PEER, group)


def of_channel(tensor: torch.Tensor, channel: shm_tensor.Channel) -> Way:
    return lambda: channel.send(tensor), lambda: channel.recv(out=tensor)


def of_megatron(tensor: torch.Tensor) -> Way:
    """Returns the calls that Megatron's schedule makes, once it is patched."""
    names = [f"tensor_{how}_{side}" for how in ("send", "recv") for side in ("next", "prev")]
    ranks = {"group": None, "prev_pipeline_rank": PEER, "next_pipeline_rank": PEER}

    def call(name: str) -> Step:
        arguments: dict[str, Any] = {**dict.fromkeys(names), **ranks, name: tensor}
        return lambda: _batched_p2p_ops(**arguments)[0].wait()

    return call(names[RANK]), call(names[2 + RANK])


def of_megatron_app(tensor: torch.Tensor, module: Any, stack: contextlib.ExitStack) -> Way:
    """Returns the put and the get of one of MegatronApp's modules, which run whole iterations."""
    size, first, last = tensor.numel(), RANK == 0, RANK == 1
    more = (PEER, PEER, last, first, 4) if module is pre_alloc else ()
    module.init_shared_memory(size, RANK, MICROBATCHES, 1, 2, None, *more, 1)
    module.init_forward_rdma(size, RANK, PEER, PEER, RANK)
    module.init_backward_rdma(size, RANK, PEER, PEER, RANK)
    stack.callback(plain.clean_rdma if module is plain else pre_alloc.join_threads)
    directions = ("forward", "backward")
    put = getattr(module, f"put_{directions[RANK]}_tensor")
    get = getattr(module, f"get_{directions[PEER]}_tensor")
    counts = [MICROBATCHES * each for each in (first, last, last, first)]
    halves = itertools.cycle(range(2 * MICROBATCHES))

    def in_turn(action: Callable[[int], object]) -> None:
        if (half := next(halves)) == 0 and module is plain:
            plain.thread_pool(
                1,
                2,
                MICROBATCHES,
                last,
                first,
                PEER,
                PEER,
                RANK,
                counts[0],
                counts[1],
                counts[2],
                counts[3],
                size,
                False,
            )
        action(half // 2)
        if half == 2 * MICROBATCHES - 1 and module is plain:
            plain.join_threads()
        elif half == 2 * MICROBATCHES - 1:
            polled(lambda: pre_alloc.check_send_finish(False) or None)

    return (
        lambda: in_turn(lambda slot: put(slot, tensor)),
        lambda: in_turn(lambda slot: tensor.copy_(polled(lambda: get(slot)))),
    )


def ways(
    tensor: torch.Tensor, group: Any, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Way]]:
    """Yields each way. All but the last leave the message in the receiver's own tensor."""

    def connect(name: str, **options: Any) -> shm_tensor.Channel:
        return stack.enter_context(shm_tensor.connect(PEER, name=name, **options))

    array, channel = tensor.numpy(), connect("plain")  # mpi4py is slower with a tensor
    yield "Open MPI", (lambda: WORLD.Send(array, PEER), lambda: WORLD.Recv(array, PEER))
    yield "gloo", of_torch(tensor, None)
    yield "send, recv(out=)", of_channel(tensor, channel)
    yield (
        "isend, irecv(out=)",
        (lambda: channel.isend(tensor).wait(), lambda: channel.irecv(out=tensor).wait()),
    )
    yield "recv(), copy_", (lambda: channel.send(tensor), lambda: tensor.copy_(channel.recv()))
    yield (
        "try_recv, copy_",
        (lambda: channel.send(tensor), lambda: tensor.copy_(polled(channel.try_recv))),
    )
    yield "verify=True", of_channel(tensor, connect("verified", verify=True))
    yield "transport=distributed", of_channel(tensor, connect("relayed", transport="distributed"))
    neighbours = (None, 1) if RANK == 0 else (0, None)
    pipeline = stack.enter_context(shm_tensor.pipeline.connect(*neighbours))
    directions: Any = ("forward", "backward")
    yield (
        "pipeline",
        (
            lambda: pipeline.send(directions[RANK], 0, tensor),
            lambda: pipeline.recv(directions[PEER], 0, out=tensor),
        ),
    )
    yield "dist.send, dist.recv", of_torch(tensor, group)
    yield "Megatron's hop", of_megatron(tensor)
    yield "MegatronApp", of_megatron_app(tensor, plain, stack)
    yield "MegatronApp, pre_alloc", of_megatron_app(tensor, pre_alloc, stack)
    yield (
        "empty(), untouched",
        (lambda: channel.send(channel.empty(tensor.shape, tensor.dtype)), channel.recv),
    )


def one_way_times(way: Way, count: int) -> list[float]:
    """Returns half of each of so many round trips, in microseconds."""
    first, second = way if RANK == 0 else way[::-1]
    times = [time.perf_counter()]
    for _ in range(count):
        first()
        second()
        times.append(time.perf_counter())
    return [(end - start) * 1e6 / 2 for start, end in itertools.pairwise(times)]


def medians(size: int, group: Any, rounds: int) -> dict[str, float]:
    """Returns each way's median. The ways take turns, and so share any noise."""
    samples: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        each = dict(ways(torch.ones(size, dtype=torch.uint8), group, stack))
        for _, (name, way) in itertools.product(range(rounds), each.items()):
            round_trip = 2e-6 * min(one_way_times(way, 2))
            count = WORLD.bcast(int(min(max(0.04 / round_trip, 2), 20_000)))
            samples.setdefault(name, []).extend(one_way_times(way, count))
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="64,4KiB,1MiB,16MiB,160MiB")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sizes = arguments.sizes.split(",")
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(WORLD.bcast(f"{folder}/store"), -1)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
        group = dist.new_group(backend="shm_tensor")
        columns = [medians(parse_size(size), group, arguments.rounds) for size in sizes]
        dist.destroy_process_group()
        WORLD.Barrier()
    if RANK == 0:
        print(MPI.Get_library_version().partition(",")[0])
        print(f"| One way, in µs | {' | '.join(sizes)} |\n{'|---' * (len(sizes) + 1)}|")
        for name in columns[0]:
            cells = (f"{column[name]:,.{int(column[name] < 10)}f}" for column in columns)
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
