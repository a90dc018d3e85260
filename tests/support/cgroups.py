"""A real memory limit, in a new cgroup under our own."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_limit(size: int) -> Iterator[Path]:
    """Yield the `cgroup.procs` of a group that may use that many bytes, and no swap."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    v1 = "memory" in groups
    parent = f"/sys/fs/cgroup/memory{groups['memory']}" if v1 else f"/sys/fs/cgroup{groups['']}"
    folder = Path(parent, f"shm-tensor-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(size))
    except OSError as error:
        if folder.exists():
            folder.rmdir()
        pytest.skip(f"cannot make a memory cgroup: {error}")
    with contextlib.suppress(OSError):
        (folder / ("memory.swappiness" if v1 else "memory.swap.max")).write_text("0")
    try:
        yield folder / "cgroup.procs"
    finally:
        deadline = time.monotonic() + 30
        while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        folder.rmdir()
