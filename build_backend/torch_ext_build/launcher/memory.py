"""Measures free memory, under the machine's and the cgroups' limits, and what processes use."""

from __future__ import annotations

import os

from .files import read_text

GIB = 1 << 30
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_USAGES = ("memory.current", "memory.usage_in_bytes")
# The kernel reclaims these before it kills. cgroup v1 counts a group's children under total_.
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


class Memory:
    def __init__(self, root: str = "/") -> None:
        self._meminfo = os.path.join(root, "proc/meminfo")
        self._physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        machine = _fields(self._meminfo).get("MemTotal:", self._physical // 1024) * 1024
        limits = {
            group: min([machine, *(n for name in _LIMITS for n in numbers(f"{group}/{name}"))])
            for group in cgroups(root)
        }
        self.limits = {group: limit for group, limit in limits.items() if limit < machine}
        self.total = min([machine, *self.limits.values()])
        # Room for the growth of the running jobs between two polls.
        self.margin = min(max(self.total // 20, GIB // 8), 4 * GIB)

    def available(self) -> int:
        left = [_fields(self._meminfo).get("MemAvailable:", self._physical // 1024) * 1024]
        for group, limit in self.limits.items():
            used = sum(number for name in _USAGES for number in numbers(f"{group}/{name}"))
            stat = _fields(f"{group}/memory.stat")
            names = _RECLAIMABLE_V1 if _RECLAIMABLE_V1[0] in stat else _RECLAIMABLE_V2
            left.append(limit - max(0, used - sum(stat.get(name, 0) for name in names)))
        return max(0, min(left))


def cgroups(root: str) -> list[str]:
    """Return the folders of this process's cgroups (v1 or v2) and of their ancestors.

    The limits of all of them apply.
    """
    groups = []
    for line in read_text(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        top, parts = os.path.join(root, "sys/fs/cgroup", controllers), path.strip("/").split("/")
        groups += [os.path.join(top, *parts[:n]).rstrip("/") for n in range(len(parts) + 1)]
    return list(dict.fromkeys(groups))


def numbers(path: str) -> list[int]:
    return [int(word) for word in read_text(path).split() if word.isdecimal()]


def process_tree(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    found = [pid]
    for member in found:  # grows as it goes
        try:
            threads = os.listdir(f"/proc/{member}/task")
        except OSError:
            continue
        for thread in threads:
            found += numbers(f"/proc/{member}/task/{thread}/children")
    return found


def resident_bytes(pid: int) -> int:
    """Return the resident bytes of a process and its descendants, without mapped files."""
    pages = (numbers(f"/proc/{member}/statm") for member in process_tree(pid))
    return sum(each[1] - each[2] for each in pages if each) * os.sysconf("SC_PAGE_SIZE")


def gibibytes(size: int) -> str:
    return f"{size / GIB:.1f} GiB"


def _fields(path: str) -> dict[str, int]:
    lines = (line.split() for line in read_text(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}
