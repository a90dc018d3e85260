"""Times recv(out=) beside Open MPI and gloo. All three fill the receiver's own buffer.

Run it with `make bench-mpi`, or: mpirun -n 2 --bind-to none python benchmarks/beside_mpi.py
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from mpi4py import MPI

import shm_tensor
from shm_tensor._settings import parse_size

SIZES = "64,512,4k,16k,64k,256k,1m,4m,16m,64m"
WORLD = MPI.COMM_WORLD
RANK = WORLD.Get_rank()
PEER = 1 - RANK
Loop = Callable[[int], list[float]]


def ping_pongs(channel: shm_tensor.Channel, size: int, *, echoes: bool) -> dict[str, Loop]:
    """Returns, for each library, a function that times so many round trips."""
    tensor, out = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)
    if echoes:
        tensor = out
    # Arrays over the same memory, since mpi4py is slower with a tensor.
    array, array_out = tensor.numpy(), out.numpy()

    def timed(send: Callable[[], object], receive: Callable[[], object]) -> Loop:
        first, second = (send, receive) if RANK == 0 else (receive, send)

        def loop(count: int) -> list[float]:
            times = [time.perf_counter()]
            for _ in range(count):
                first()
                second()
                times.append(time.perf_counter())
            return [(end - start) * 1e6 / 2 for start, end in itertools.pairwise(times)]

        return loop

    return {
        "ours": timed(lambda: channel.send(tensor), lambda: channel.recv(out=out)),
        "mpi": timed(lambda: WORLD.Send(array, PEER), lambda: WORLD.Recv(array_out, PEER)),
        "gloo": timed(lambda: dist.send(tensor, PEER), lambda: dist.recv(out, PEER)),
    }


def measure(loops: dict[str, Loop], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Returns one-way times in microseconds. The libraries take turns, and share any noise."""
    samples: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            round_trip = 2e-6 * statistics.mean(loop(8)[2:])
            samples[name] += loop(WORLD.bcast(int(min(max(seconds / round_trip, 5), 50_000))))
    return samples


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    # Each ends by itself if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def print_row(size: str, samples: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(times) for name, times in samples.items()}
    cells = [size]
    for name, times in samples.items():
        tail = statistics.quantiles(times, n=100, method="inclusive")[98]
        cells += [f"{value:,.2f}" for value in (medians[name], tail, statistics.mean(times))]
    cells += [f"{medians[name] / medians['ours']:.2f}" for name in ("mpi", "gloo")]
    print("".join(f"{cell:>11}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default=SIZES)
    parser.add_argument("--busy", type=int, default=0, help="processes that spin meanwhile")
    parser.add_argument("--echo", action="store_true", help="send back what was received")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.05, help="for each turn")
    parser.add_argument("--transport", default="shm")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(WORLD.bcast(f"{folder}/store"), -1)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
        with (
            shm_tensor.connect(PEER, transport=arguments.transport) as channel,
            busy_processes(arguments.busy if RANK == 0 else 0),
        ):
            if RANK == 0:
                library = MPI.Get_library_version().partition(",")[0]
                print(f"One way, in microseconds: {channel.transport}, {library}")
                names = [word for name in ("ours", "mpi", "gloo") for word in (name, "p99", "mean")]
                print("".join(f"{name:>11}" for name in ("size", *names, "mpi/ours", "gloo/ours")))
            for size in arguments.sizes.split(","):
                loops = ping_pongs(channel, parse_size(size), echoes=arguments.echo)
                samples = measure(loops, arguments.rounds, arguments.seconds)
                if RANK == 0:
                    print_row(size, samples)
        dist.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main()
