"""shm-tensor bench: times transfers between two ranks."""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._connect.options import DEFAULT_POOL_BYTES
from ..channel import Channel, connect
from .bench_methods import Step, isend_host_seconds, kernel_share_of_copy, round_trips
from .ranks import STEP_SECONDS, Rank, run_on_two_ranks

_LIKE_WORK = ("recv_out", "gloo")
_HEADINGS = {
    "recv": "recv()",
    "pool": "pool tensor",
    "verify": "verify",
    "copy": "copy_",
    "queue": "mp.Queue",
}


def _meet(rank: Rank, value: float = 0) -> float:
    """Waits for the peer, and returns the leading rank's value."""
    ours, theirs = torch.tensor([float(value)]), torch.zeros(1)
    work = dist.isend(ours, rank.peer)
    dist.recv(theirs, rank.peer)
    assert work is not None
    work.wait()
    return float(ours if rank.leads else theirs)


def _time(step: Step, count: int) -> list[float]:
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        step()
        samples.append(time.perf_counter() - began)
    return samples


def _one_way_seconds(rank: Rank, step: Step, seconds: float, *, alone: bool) -> list[float]:
    runs = rank.leads or not alone
    estimate = min(_time(step, 4)) if runs else 1.0
    count = int(_meet(rank, min(max(seconds / estimate, 3), 20_000)))
    samples = _time(step, count) if runs else [0.0]
    _meet(rank)
    return [sample / 2 for sample in samples]


def _channel_cpu_seconds() -> float:
    """Returns the CPU time of this thread and the channels' threads, leaving out gloo's."""
    seconds = time.thread_time()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text() == "shm_tensor\n":
                seconds += int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def _idle_core_percent(rank: Rank, channel: Channel, seconds: float) -> float:
    """Returns the percentage of a core that the leading rank uses while it waits in recv()."""
    began, used = time.perf_counter(), _channel_cpu_seconds()
    if rank.leads:
        channel.recv()
    else:
        time.sleep(seconds)
        channel.send(torch.empty(0))
    return 100 * (_channel_cpu_seconds() - used) / (time.perf_counter() - began)


def _nccl_group(rank: Rank) -> dist.ProcessGroup | None:
    if rank.device.type != "cuda" or torch.cuda.device_count() < 2 or not dist.is_nccl_available():
        return None
    pair = sorted((dist.get_rank(), rank.peer))
    group: dist.ProcessGroup = dist.new_group(pair, backend="nccl", use_local_synchronization=True)
    return group


def _show_progress(rank: Rank, done: float | None, label: str = "") -> None:
    """Draws a progress bar. Not with tqdm, so that installing needs nothing but torch."""
    if rank.leads and sys.stderr.isatty():
        bar = "" if done is None else f"[{'#' * round(30 * done):<30}] {done:4.0%}  {label}"
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)


def _measure(rank: Rank, plain: Channel, verified: Channel) -> dict[str, Any]:
    sizes, quick = rank.arguments.sizes, rank.arguments.quick
    rounds, nccl = 2 if quick else 7, _nccl_group(rank)
    rows = []
    for index, size in enumerate(sizes):
        steps = round_trips(rank, size, plain, verified, nccl)
        samples: dict[str, list[float]] = {name: [] for name in steps}
        for turn in range(rounds):  # Interleaved, so that a noisy moment falls on all alike.
            _show_progress(rank, (index + turn / rounds) / len(sizes), _size_text(size))
            for name, step in steps.items():
                samples[name] += _one_way_seconds(rank, step, 0.04, alone=name == "copy")
        times = {name: 1e6 * statistics.median(values) for name, values in samples.items()}
        tails = {name: 1e6 * sorted(all_)[len(all_) * 99 // 100] for name, all_ in samples.items()}
        rows.append({"bytes": size, "one_way_us": times, "p99_us": tails})
    _show_progress(rank, None)

    results: dict[str, Any] = {"rows": rows}
    if rank.device.type == "cuda":
        results["isend_host_us"] = 1e6 * statistics.median(isend_host_seconds(rank, plain))
        share = kernel_share_of_copy(rank.device, 3 if quick else 50) if rank.leads else None
        results["kernel_share_of_copy"] = share
        _meet(rank)
    results["idle_core_percent"] = _idle_core_percent(rank, plain, 0.5 if quick else 2)
    return results


def _size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def _print_row(*cells: str | float) -> None:
    print("".join(f"{cell:>12}" if isinstance(cell, str) else f"{cell:>12,.1f}" for cell in cells))


def _print_table(report: dict[str, Any]) -> None:
    route = f", CUDA {report['cuda_route']}" if report["cuda_route"] else ""
    print(
        f"One-way time in microseconds: {report['device']} tensors over {report['transport']}"
        f"{route}, torch {report['torch']}, {report['cores']} cores"
    )
    print("\nInto the receiver's own tensor: the median, and the 99th percentile")
    _print_row("size", "recv(out=)", "p99", "gloo", "p99", "gloo / ours")
    for row in report["rows"]:
        times, tails = row["one_way_us"], row["p99_us"]
        cells = [of[name] for name in _LIKE_WORK for of in (times, tails)]
        _print_row(_size_text(row["bytes"]), *cells, f"{times['gloo'] / times['recv_out']:.1f}x")
    print("\nOther ways, whose work differs: recv() may return a view, which nobody reads here")
    names = [name for name in report["rows"][0]["one_way_us"] if name not in _LIKE_WORK]
    _print_row("size", *(_HEADINGS.get(name, name) for name in names))
    for row in report["rows"]:
        _print_row(_size_text(row["bytes"]), *(row["one_way_us"][name] for name in names))
    print()
    print(f"A rank that waits for a silent peer uses {report['idle_core_percent']:.2f}% of a core.")
    if "isend_host_us" in report:
        print(f"isend of 16 MiB costs the host {report['isend_host_us']:.1f} microseconds.")
    if share := report.get("kernel_share_of_copy"):
        print(f"The checksum kernel reaches {share:.0%} of a device copy's bandwidth at 256 MiB.")


def _bench(rank: Rank) -> None:
    arguments = rank.arguments
    options = {
        "transport": arguments.transport,
        "timeout": STEP_SECONDS,
        "pool_bytes": max(DEFAULT_POOL_BYTES, 2 * max(arguments.sizes)),
    }
    with (
        connect(rank.peer, name="bench", verify=False, **options) as plain,
        connect(rank.peer, name="bench-verified", verify=True, **options) as verified,
    ):
        report = _measure(rank, plain, verified) | {
            "device": arguments.device,
            "transport": str(plain.transport),
            "cuda_route": plain.transport.cuda,
            "torch": torch.__version__,
            "cores": len(os.sched_getaffinity(0)),
        }
    if rank.leads and arguments.json:
        print(json.dumps(report, indent=2))
    elif rank.leads:
        _print_table(report)


def run(arguments: argparse.Namespace) -> int:
    return run_on_two_ranks(_bench, arguments)
