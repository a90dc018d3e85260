"""Measures a build, and ends it with its corrections, time, peak memory and cache hits."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .._util.log import format_seconds, log, log_output
from ..launcher.memory import gibibytes, resident_bytes
from .session import Session

_SAMPLE_SECONDS = 1
_COSTLIEST = 10
_WORTH_A_CACHE = 60  # seconds of compiling


@dataclass(frozen=True)
class _Job:
    how: str  # hit, compiled, linked or header; "+header" if it has used one
    seconds: float
    peak: int
    name: str

    @classmethod
    def parse(cls, entry: str) -> _Job:
        _, how, seconds, peak, name = entry.split(" ", 4)
        return cls(how, float(seconds), int(peak), name)


@contextlib.contextmanager
def summarised(session: Session, cache: str | None) -> Iterator[None]:
    """Measure the block. Then print the corrections and, after a success, the costs."""
    began, cpu_before, peak, ended = time.monotonic(), _cpu_seconds(), 0, threading.Event()

    def sample() -> None:
        nonlocal peak
        while not ended.wait(_SAMPLE_SECONDS):
            peak = max(peak, resident_bytes(os.getpid()))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        for correction in session.entries("correction"):
            log(correction, important=True)
    if not (jobs := list(map(_Job.parse, session.entries("job")))):
        return
    costliest = sorted((job for job in jobs if job.how != "hit"), key=lambda job: -job.seconds)
    rows = [f"{j.seconds:8.1f} s {gibibytes(j.peak):>9}  {j.name}" for j in costliest[:_COSTLIEST]]
    log_output(["The costliest files, by CPU time and peak memory:", *rows])
    wall, cpu = map(format_seconds, (time.monotonic() - began, _cpu_seconds() - cpu_before))
    steps = [float(entry.split()[0]) for entry in session.entries("step")]
    remote = f" here, {format_seconds(sum(steps))} on workers" if steps else ""
    memory = gibibytes(max(peak, *(job.peak for job in jobs)))
    line = f"built in {wall} ({cpu} of CPU{remote}), peak memory {memory}, {_counts(jobs, cache)}"
    log(line, important=True)
    if uncached := session.entries("uncached"):
        cause = "as not all that they read or write is known"
        log(f"{len(uncached)} cannot be cached, such as {uncached[0]}, {cause}", important=True)
    if not cache and sum(job.seconds for job in jobs) > _WORTH_A_CACHE:
        cure = "install ccache, or pass -C torch.fetch-toolkit=on"
        log(f"to compile each file only once, {cure}", important=True)


def _counts(jobs: list[_Job], cache: str | None) -> str:
    counts = Counter(word for job in jobs for word in job.how.replace("+", " +").split())
    total = counts["hit"] + counts["compiled"]
    files = f"{total} file{'s' * (total != 1)}"
    if not cache:
        text = f"{files} compiled, no compiler cache"
    elif os.path.basename(cache) == "sccache":
        text = f"{files} through sccache (its hits: sccache --show-stats)"
    else:
        text = f"{counts['hit']} of {files} from ccache"
    return text + (f", {counts['+header']} with precompiled headers" if counts["+header"] else "")


def _cpu_seconds() -> float:
    return sum(os.times()[:4])
