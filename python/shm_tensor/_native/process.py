"""Facts about this process."""

import os
from pathlib import Path


def seconds_from_boot_to_start() -> float:
    """Returns when this process started, by CLOCK_BOOTTIME, or 0 without /proc."""
    try:
        ticks = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]
    except OSError:
        return 0.0
    return int(ticks) / os.sysconf("SC_CLK_TCK")
