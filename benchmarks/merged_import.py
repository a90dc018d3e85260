"""Times what a merged wheel's loader adds to an import, when no bytecode has been cached.

Run it with a Python that has torch and a merged wheel installed.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROUNDS = 20
# A .pth file may have imported the loader already.
TIMED = """
import sys, time, torch
sys.modules.pop(name := sys.argv[1], None)
sys.pycache_prefix = sys.argv[2]
began = time.perf_counter()
__import__(name)._variant()
print(time.perf_counter() - began)
"""


def main() -> None:
    loaders = sorted(Path(sysconfig.get_path("platlib")).glob("_torch_variants_*.py"))
    if not loaders:
        raise SystemExit("no merged wheel is installed")
    for loader in loaders:
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-B", "-c", TIMED, loader.stem, empty]
            times = [float(subprocess.check_output(command, timeout=300)) for _ in range(ROUNDS)]
        print(f"{loader.stem}: {statistics.median(times) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
