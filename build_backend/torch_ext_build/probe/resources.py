"""The cores and memory that this process may use, cgroup limits included."""

from __future__ import annotations

import math
import os
from pathlib import Path

from ..launcher.memory import Memory, cgroups, numbers
from ..spec.facts import Resources


def measure_resources(root: Path = Path("/")) -> Resources:
    cores = [len(os.sched_getaffinity(0))]
    for group in cgroups(str(root)):
        # "max" and -1 mean no limit, and give fewer numbers than a limit has.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            quota_and_period = [number for name in names for number in numbers(f"{group}/{name}")]
            if len(quota_and_period) == 2:
                cores.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return Resources(min(cores), Memory(str(root)).available())
