"""Writes the records of a large, healthy job, for `shm-tensor explain`.

The stages form rings, so that every rank has two channels, and every history is full.
"""

import json
import random
from pathlib import Path
from typing import Any

STAGES, RANKS_PER_HOST, HISTORY, MICROBATCHES = 16, 8, 256, 32
EPOCH, STEP = 1_800_000_000 * 10**9, 20_000_000
LIFETIME = 600 * 10**9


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


def channel(rank: int, ranks: int, step: int, clock: int) -> dict[str, Any]:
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
    return {
        "peer": peer,
        "name": "megatron",
        "id": f"{rank if step == 1 else peer:032x}",
        "transport": "rdma",
        "state": "open",
        "peer_state": "connected",
        "backlog_bytes": 0,
        "backlog_limit": 4 << 30,
        "pending": [],
        "pending_omitted": 0,
        "history": [list(one.values()) for one in history],
    }


def write_records(folder: Path, ranks: int) -> None:
    random.seed(0)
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
            "started": clock - LIFETIME,
            "written": clock + HISTORY * STEP,
            "reason": "request",
            "stack": ["train.py:88 in main"],
            "columns": list(row("send", "forward", 0, 0, 0)),
            "channels": [channel(rank, ranks, step, clock) for step in (-1, 1)],
        }
        (folder / f"rank-{rank}.node{host}.{1000 + rank}.json").write_text(json.dumps(record))
