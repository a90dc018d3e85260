"""What the launcher costs, for this Python's torch: for one command, and for many tiny files.

The one command's compiler is `true`, so the difference between the two times is all the launcher's.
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

BACKEND = Path(__file__).resolve().parents[1] / "build_backend"
ROUNDS, FILES = 200, 300
SETUP = """from glob import glob
from setuptools import Extension, setup
setup(name="tiny", version="1", ext_modules=[Extension("tiny", sorted(glob("*.c")))])
"""
MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", NULL, -1};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModule_Create(&definition); }
"""


def milliseconds(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True)
    return (time.perf_counter() - start) * 1000


def one_command(folder: Path) -> None:
    sys.path.insert(0, str(BACKEND))
    from torch_ext_build.builder.request import Request
    from torch_ext_build.builder.session import open_session
    from torch_ext_build.launcher import JOURNAL_VARIABLE

    environ = {**os.environ, "CXX": "/bin/true", "CUDAHOSTCXX": "g++", "CCACHE_DISABLE": "1"}
    request = Request.from_command({"torch.cache-dir": str(folder)}, folder, environ)
    plan = request.plan()
    plan = replace(plan, compilers=replace(plan.compilers, cache=None))
    flags = [f"-I{path}" for path in (*plan.torch.include_dirs, *Path("/usr").glob("*"))]
    (source := folder / "m.cpp").write_text("#include <torch/extension.h>\n")
    flags += ["-D_GLIBCXX_USE_CXX11_ABI=0", "-std=c++14", "-c", str(source), "-o", f"{source}.o"]
    with open_session(request.spec(plan)) as session:
        env = {**session.environ, JOURNAL_VARIABLE: str(session.scratch / "journal")}
        added = sorted(
            milliseconds([env["CXX"], *flags], env) - milliseconds(["/bin/true", *flags], env)
            for _ in range(ROUNDS)
        )
    median, slowest = statistics.median(added), added[ROUNDS * 99 // 100 - 1]
    print(f"one command: median {median:.1f} ms, 99th percentile {slowest:.1f} ms")


def many_files(folder: Path) -> None:
    """Build with pip and with an empty compiler cache, and compare their CPU time."""
    (project := folder / "project").mkdir()
    (project / "setup.py").write_text(SETUP)
    (project / "m.c").write_text(MODULE)
    for number in range(FILES - 1):
        (project / f"f{number}.c").write_text(f"int f{number}(void) {{ return {number}; }}\n")
    env = {**os.environ, "PYTHONPATH": str(BACKEND), "CCACHE_DIR": str(folder / "ccache")}
    seconds = []
    for words in (
        ["pip", "wheel", "--no-build-isolation", "--no-deps"],
        ["torch_ext_build", "wheel", "--no-isolation", f"-Ctorch.cache-dir={folder}"],
    ):
        before = sum(os.times()[2:4])
        subprocess.run(
            [sys.executable, "-m", *words, "-q", project], env=env, cwd=folder, check=True
        )
        seconds.append(sum(os.times()[2:4]) - before)
    pips, ours = seconds
    print(f"{FILES} tiny C files: {ours:.1f} s of CPU, pip {pips:.1f} s, ratio {ours / pips:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        one_command(Path(scratch))
        many_files(Path(scratch))
