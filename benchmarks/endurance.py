"""Long runs and heavy loads. Each starts its own ranks.

python benchmarks/endurance.py soak [MESSAGES] | tags | ring | large | poll
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import shm_tensor_new_rdma
import torch
import torch.distributed as dist

import shm_tensor

MIB = 1 << 20


def memory_mib(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0]) >> 10


def soak(rank: int) -> None:
    """Mixed sizes both ways with verify=True. Every byte is compared as well."""
    total = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000_000
    choose, source = (
        random.Random(0),
        torch.randint(-(2**62), 2**62, (3 * MIB,), generator=torch.manual_seed(0)),
    )
    sizes = [int(2 ** choose.uniform(0, 10)) - 1 for _ in range(9990)]
    sizes += [int(2 ** choose.uniform(10, 20)) for _ in range(16)] + [2 * MIB + 1]
    messages = [source[(start := choose.randrange(MIB - 1)) : start + size] for size in sizes]
    with shm_tensor.connect(1 - rank, verify=True, pool_bytes=16 * MIB) as channel:
        for first in range(0, total // 2, 10):
            window = [(i % 3, messages[i % len(messages)]) for i in range(first, first + 10)]
            for tag, message in window:
                channel.isend(message, tag)
            for tag, message in window:
                if not torch.equal(channel.recv(tag), message):
                    raise SystemExit(f"a wrong byte after {2 * first} messages")
            if rank == 0 and 2 * (first + 10) % (total // 10) == 0:
                moved = 2 * channel.stats()["bytes_sent"] / 2**30
                print(
                    f"{2 * (first + 10):>11,} messages {moved:6.1f} GiB  "
                    f"resident {memory_mib()} MiB",
                    flush=True,
                )


def tags(rank: int) -> None:
    """Receives posted on many tags at once, and matched in the opposite order."""
    with shm_tensor.connect(1 - rank) as channel:
        for count in (1_000, 1_000, 10_000, 100_000):  # The first warms up.
            tensor, before = torch.ones(256), memory_mib()
            dist.barrier()
            began = time.perf_counter()
            receives = [channel.irecv(tag) for tag in range(count)]
            for tag in reversed(range(count)):
                channel.send(tensor, tag)
            for work in receives:
                work.wait()
            each = 1e6 * (time.perf_counter() - began) / count
            if rank == 0:
                print(f"{count:>7,} tags  {each:5.1f} us each  +{memory_mib() - before} MiB")
            receives.clear()


def ring(rank: int) -> None:
    """Every rank passes a tensor to the next, in step, with more ranks than cores."""
    world = dist.get_world_size()
    before, after = (rank - 1) % world, (rank + 1) % world
    groups = {backend: dist.new_group(backend=backend) for backend in ("gloo", "shm_tensor")}
    for size, rounds in ((4096, 300), (MIB, 50)):
        tensor, out, times = torch.ones(size // 4), torch.ones(size // 4), {}
        for backend, group in [*groups.items()] * 2:  # The first pass warms up.
            dist.barrier()
            began = time.perf_counter()
            for _ in range(rounds):
                operations = [
                    dist.P2POp(dist.isend, tensor, after, group),
                    dist.P2POp(dist.irecv, out, before, group),
                ]
                for work in dist.batch_isend_irecv(operations):
                    work.wait()
            times[backend] = 1e6 * (time.perf_counter() - began) / rounds / world
        if rank == 0:
            print(
                f"{world:>2} ranks {size >> 10:>5} KiB  us a message: "
                f"gloo {times['gloo']:6.1f}  shm_tensor {times['shm_tensor']:6.1f}"
            )


def large(rank: int) -> None:
    """Tensors beyond the pool, into `out`."""
    with shm_tensor.connect(1 - rank, pool_bytes=64 * MIB, backlog_bytes=0) as channel:
        for mib in (100, 1024):
            tensor, seconds = torch.ones(mib * MIB, dtype=torch.uint8), []
            for _ in range(3):
                dist.barrier()
                began = time.perf_counter()
                if rank == 1:
                    channel.send(tensor)
                else:
                    channel.recv(out=tensor)
                seconds.append(time.perf_counter() - began)
            if rank == 0:
                print(
                    f"{mib:>5} MiB  {1e6 * min(seconds) / mib:5.1f} us a MiB  "
                    f"peak beside the tensor {memory_mib('VmHWM') - mib} MiB"
                )
            del tensor


def poll(rank: int) -> None:
    """A get of MegatronApp's that finds nothing."""
    module = shm_tensor_new_rdma
    module.init_shared_memory(8, rank, 4, 1, 2, None, 1)
    module.init_backward_rdma(8, rank, 1 - rank, 1 - rank, rank)
    if rank == 1:
        best = min(timeit.repeat(lambda: module.get_forward_tensor(2), number=100_000, repeat=5))
        print(f"an empty get_forward_tensor takes {10 * best:.2f} us")


def run_rank(body: Callable[[int], None], path: str, rank: int, world: int) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(path, world), rank=rank, world_size=world)
    body(rank)
    dist.barrier()


def main() -> None:
    loads = {load.__name__: load for load in (soak, tags, ring, large, poll)}
    if len(sys.argv) < 2 or sys.argv[1] not in loads:
        sys.exit(__doc__)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    body, fork = loads[sys.argv[1]], multiprocessing.get_context("fork")
    for world in (2, 4, 16) if body is ring else (2,):
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                fork.Process(
                    target=run_rank, args=(body, f"{folder}/store", rank, world), daemon=True
                )
                for rank in range(world)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(3600)
            if any(process.exitcode != 0 for process in ranks):
                sys.exit("a rank failed")


if __name__ == "__main__":
    main()
