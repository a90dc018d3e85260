"""A rank that joins a group and sums the ranks: launch_job.py WAY [KEYWORDS_AS_JSON]."""

import json
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from shm_tensor._checks.launch import check_every_init, init_distributed

way = sys.argv[1]
keywords = json.loads(sys.argv[2] if len(sys.argv) > 2 else "{}")
keywords["timeout"] = timedelta(seconds=keywords.get("timeout", 120))
if way == "hooked":
    check_every_init()
    check_every_init()
from torch.distributed import init_process_group  # noqa: E402 (as a launched script would)

time.sleep(float(os.environ.get("LATE_BY", 0)))
for _ in range(int(os.environ.get("ROUNDS", 1))):
    (init_distributed if way == "checked" else init_process_group)("gloo", **keywords)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} summed {total}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(float(os.environ.get("PAUSE", 0)))
