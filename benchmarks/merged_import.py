"""Times what a merged wheel's loader adds to an import, with its bytecode cached and without.

Run it with a Python that has torch and a merged wheel installed.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROUNDS = 7
# A .pth file may have imported the loader already.
TIMED = """
import sys, time, torch
sys.modules.pop(name := sys.argv[1], None)
sys.pycache_prefix = sys.argv[2] or None
began = time.perf_counter()
__import__(name)._variant()
print(time.perf_counter() - began)
"""


def milliseconds(loader: str, cache: str) -> float:
    command = [sys.executable, "-B", "-c", TIMED, loader, cache]
    times = [float(subprocess.check_output(command, timeout=300)) for _ in range(ROUNDS)]
    return statistics.median(times) * 1000


def main() -> None:
    loaders = sorted(Path(sysconfig.get_path("platlib")).glob("_torch_variants_*.py"))
    if not loaders:
        raise SystemExit("no merged wheel is installed")
    for loader in loaders:
        with tempfile.TemporaryDirectory() as empty:
            cached, compiled = (milliseconds(loader.stem, cache) for cache in ("", empty))
        print(f"{loader.stem}: {cached:.1f} ms, and {compiled:.1f} ms without bytecode")


if __name__ == "__main__":
    main()
