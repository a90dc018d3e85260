"""CPU seconds to build through the backend, beside setuptools building one empty torch module.

Run it with a Python that has torch and the build tools. Every figure is a whole
`pip wheel --no-build-isolation` command of a clone of HEAD, with CUDA off.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_BUILD = 3600
BASELINE = "setuptools, one empty torch/extension.h module"
# Python's own flags include -g, which would slow the baseline and flatter the ratios.
BASELINE_FILES = {
    "empty.cpp": "#include <torch/extension.h>\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n",
    "setup.py": """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
module = CppExtension("empty", ["empty.cpp"], extra_compile_args=["-O2", "-g0"])
setup(name="empty", version="1", ext_modules=[module], cmdclass={"build_ext": BuildExtension})
""",
}


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(source: Path, scratch: Path, *settings: str, ccache: bool = False) -> float:
    env = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(scratch / "clone" / "build_backend"),
        "TORCH_EXT_BUILD_CUDA": "off",
        "CCACHE_DIR": str(scratch / "ccache"),
        **({} if ccache else {"CCACHE_DISABLE": "1"}),
    }
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--use-pep517", *settings]
    command = [sys.executable, "-m", "pip", "wheel", *options, "-w", str(scratch), str(source)]
    before = cpu_seconds_of_children()
    done = subprocess.run(command, env=env, capture_output=True, timeout=SECONDS_PER_BUILD)
    if done.returncode:
        raise SystemExit(f"building {source} failed:\n{os.fsdecode(done.stdout + done.stderr)}")
    return cpu_seconds_of_children() - before


def measure(scratch: Path) -> Iterator[tuple[str, float]]:
    """Build each case, and yield its name and CPU seconds."""
    clone, baseline = scratch / "clone", scratch / "baseline"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True, timeout=600)
    baseline.mkdir()
    for name, text in BASELINE_FILES.items():
        (baseline / name).write_text(text)
    kept = "-Cbuild-dir=build"
    yield BASELINE, build(baseline, scratch)
    yield "the CMake example, cold", build(clone / "examples/cmake_extension", scratch)
    yield "shm-tensor, cold", build(clone, scratch, kept)
    yield "shm-tensor, unchanged, build-dir kept", build(clone, scratch, kept)
    if shutil.which("ccache"):
        shutil.rmtree(clone / "build")
        build(clone, scratch, ccache=True)
        yield "shm-tensor, unchanged, ccache only", build(clone, scratch, ccache=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="rounds; the median is shown")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if shutil.which("sccache") and not shutil.which("ccache"):
        parser.error("sccache compiles in a server, whose time is not counted. Take it off PATH")

    cases: dict[str, list[float]] = {}
    for repeat in range(1, arguments.repeats + 1):
        with tempfile.TemporaryDirectory() as scratch:
            for name, seconds in measure(Path(scratch)):
                print(f"round {repeat}: {name}: {seconds:.1f} s", file=sys.stderr)
                cases.setdefault(name, []).append(seconds)

    baseline = statistics.median(cases[BASELINE])
    rows = [
        (name, statistics.median(times), statistics.median(times) / baseline)
        for name, times in cases.items()
    ]
    torch = importlib.metadata.version("torch")
    if arguments.json:
        keys = ("case", "cpu_seconds", "ratio")
        results = [dict(zip(keys, row, strict=True)) for row in rows]
        print(json.dumps({"torch": torch, "results": results}, indent=2))
        return
    print(f"torch {torch}, median of {arguments.repeats}\n{'':<48} CPU s  ratio")
    for name, seconds, ratio in rows:
        print(f"{name:<48}{seconds:>6.1f}{ratio:>7.2f}")


if __name__ == "__main__":
    main()
