"""The cores and memory that this process may use, cgroup limits included."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..model.facts import Resources


def measure_resources(root: Path = Path("/")) -> Resources:
    cores = [len(os.sched_getaffinity(0))]
    available = re.search(r"MemAvailable:\s+(\d+) kB", _text(root / "proc/meminfo"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = [int(available[1]) * 1024 if available else physical]
    for group in _cgroups(root):
        # "max" and -1 mean no limit, and give fewer numbers than a limit has.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            quota_and_period = [number for name in names for number in _numbers(group / name)]
            if len(quota_and_period) == 2:
                cores.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory += _numbers(group / name)
    return Resources(min(cores), min(memory))


def _cgroups(root: Path) -> Iterator[Path]:
    """Our groups, of version 1 or 2, and their ancestors: the limits of all of them apply."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
