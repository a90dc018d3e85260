"""Times `shm-tensor explain`, timeline included, on the made-up records of a large job.

The stages form rings, so that every rank has two channels, and every history is full. The command
runs from the source tree: it needs no build and no torch.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parents[1] / "python"
STAGES, RANKS_PER_HOST, HISTORY, MICROBATCHES = 16, 8, 256, 32
EPOCH, STEP = 1_800_000_000 * 10**9, 20_000_000
HANG = 600 * 10**9


def row(direction: str, phase: str, stage: int, number: int, now: int) -> dict[str, Any]:
    chunk, microbatch = divmod(number, MICROBATCHES)
    now += random.randrange(10**5)
    is_send = direction == "send"
    return {
        "direction": direction,
        "state": "done",
        "tag": int(phase == "backward"),
        "dtype": "bfloat16",
        "shape": [4096, 1, 8192],
        "bytes": 4096 * 8192 * 2,
        "route": "staged",
        "message": 50_000 + number,
        "started": now + (STEP // 4 if is_send else 0),
        "wait_began": None if is_send else now + 5000,
        "finished": now + (STEP // 4 + 300_000 if is_send else STEP // 3),
        "stage": stage,
        "phase": phase,
        "chunk": chunk,
        "microbatch": microbatch,
        "label": f"{phase} microbatch {microbatch} of chunk {chunk}",
        "any_source": False,
        "backlog_full": False,
        "error": None,
    }


def channel(rank: int, ranks: int, step: int, clock: int, is_stuck: bool) -> dict[str, Any]:
    """Returns the channel to the next stage for a `step` of 1, and to the previous for -1."""
    width = ranks // STAGES
    stage, peer = rank // width, (rank + step * width) % ranks
    directions = ("send", "recv") if step == 1 else ("recv", "send")
    history = [
        row(direction, phase, stage, number, clock + (2 * number + half) * STEP)
        for number in range(HISTORY // 2)
        for half, (direction, phase) in enumerate(
            zip(directions, ("forward", "backward"), strict=True)
        )
    ]
    pending = []
    if is_stuck and step == -1:
        waiting = {"state": "waiting", "message": None, "finished": None}
        pending = [row("recv", "forward", stage, 0, clock + HISTORY * STEP) | waiting]
    return {
        "peer": peer,
        "name": "megatron",
        "id": f"{rank if step == 1 else peer:032x}",
        "transport": "rdma",
        "state": "open",
        "peer_state": "connected",
        "backlog_bytes": 0,
        "backlog_limit": 4 << 30,
        "pending": [list(one.values()) for one in pending],
        "pending_omitted": 0,
        "history": [list(one.values()) for one in history],
    }


def write_records(folder: Path, ranks: int, is_stuck: bool) -> None:
    for rank in range(ranks):
        host = rank // RANKS_PER_HOST
        clock = EPOCH + random.Random(host).randrange(50_000_000)  # Each host's is a little off.
        record = {
            "format": "shm-tensor records",
            "version": 1,
            "rank": rank,
            "world_size": ranks,
            "host": f"node{host}",
            "pid": 1000 + rank,
            "started": clock - HANG,
            "written": clock + HISTORY * STEP + is_stuck * HANG,
            "reason": "request",
            "stack": ["train.py:88 in main"],
            "columns": list(row("send", "forward", 0, 0, 0)),
            "channels": [channel(rank, ranks, step, clock, is_stuck) for step in (-1, 1)],
        }
        (folder / f"rank-{rank}.node{host}.{1000 + rank}.json").write_text(json.dumps(record))


def time_command(folder: Path, is_stuck: bool) -> tuple[float, str]:
    command = [sys.executable, "-m", "shm_tensor", "explain", str(folder)]
    environment = os.environ | {"PYTHONPATH": str(SOURCES)}
    began = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    seconds = time.perf_counter() - began
    if result.returncode != is_stuck or result.stderr or "Note:" in result.stdout:
        raise SystemExit(result.stdout + result.stderr)
    return seconds, result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help=f"a multiple of {STAGES}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    random.seed(0)
    for is_stuck in (False, True):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_records(folder, arguments.ranks, is_stuck)
            read = sum(path.stat().st_size for path in folder.iterdir())
            runs = [time_command(folder, is_stuck) for _ in range(arguments.rounds)]
            written = (folder / "timeline.json").stat().st_size
        times = [seconds for seconds, _ in runs]
        print(
            f"{arguments.ranks} ranks, {'deadlocked' if is_stuck else 'healthy'}: median "
            f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}); "
            f"{read >> 20} MiB read, {written >> 20} MiB of timeline, "
            f"{len(runs[0][1].splitlines())} lines printed"
        )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
