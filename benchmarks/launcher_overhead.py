"""Milliseconds that the launcher adds to one command, for this Python's torch.

The compiler is `true`, so the difference between the two times is all the launcher's.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

ROUNDS = 200


def milliseconds(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True)
    return (time.perf_counter() - start) * 1000


def main() -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "build_backend"))
    from torch_ext_build.builder.request import Request
    from torch_ext_build.builder.session import open_session
    from torch_ext_build.launcher.journal import JOURNAL_VARIABLE

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CXX="/bin/true", CUDAHOSTCXX="g++")
        request = Request.from_command({"torch.cache-dir": folder}, Path(folder))
        plan = request.plan()
        plan = replace(plan, compilers=replace(plan.compilers, cache=None))
        flags = [f"-I{path}" for path in (*plan.torch.include_dirs, *Path("/usr").glob("*"))]
        flags += ["-D_GLIBCXX_USE_CXX11_ABI=0", "-std=c++14", "-c", "m.cpp", "-o", "m.o"]
        os.chdir(folder)
        Path("m.cpp").touch()  # so that the command is admitted and measured, as a real one is
        with open_session(request, plan) as session:
            env = {**session.environ, JOURNAL_VARIABLE: f"{folder}/journal"}
            added = sorted(
                milliseconds([env["CXX"], *flags], env) - milliseconds(["/bin/true", *flags], env)
                for _ in range(ROUNDS)
            )
    slowest = added[ROUNDS * 99 // 100 - 1]
    print(f"median {statistics.median(added):.1f} ms, 99th percentile {slowest:.1f} ms")


if __name__ == "__main__":
    main()
