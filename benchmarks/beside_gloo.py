"""Times dist.send to dist.recv beside gloo: torchrun --nproc-per-node 2 benchmarks/beside_gloo.py

The backends take turns. Gloo's median jumps tenfold between runs, so its lower quartile counts.
"""

import statistics
import time

import torch
import torch.distributed as dist

import shm_tensor  # noqa: F401

SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20)
TURNS, SECONDS = 9, 0.05


def one_way_microseconds(group: dist.ProcessGroup, size: int, count: int) -> list[float]:
    tensor, out = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)
    peer, times = 1 - dist.get_rank(), []
    for _ in range(count):
        began = time.perf_counter()
        if peer == 1:
            dist.send(tensor, peer, group)
        dist.recv(out, peer, group)
        if peer == 0:
            dist.send(tensor, peer, group)
        times.append((time.perf_counter() - began) * 1e6 / 2)
    return times


def main() -> None:
    dist.init_process_group("gloo")
    groups = [dist.new_group(backend=name) for name in ("shm_tensor", "gloo")]
    for size in SIZES:
        ours: list[float] = []
        gloos: list[float] = []
        for _ in range(TURNS):
            for group, samples in zip(groups, (ours, gloos), strict=True):
                each = statistics.median(one_way_microseconds(group, size, 5)) * 2e-6
                dist.broadcast(count := torch.tensor(max(int(SECONDS / each), 5)), 0)
                samples += one_way_microseconds(group, size, int(count))
        median, quartile = statistics.median(ours), statistics.quantiles(gloos, n=4)[0]
        if dist.get_rank() == 0:
            print(
                f"{size:>9} B: ours {median:.1f} us, gloo {quartile:.1f}: {quartile / median:.1f}x"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
