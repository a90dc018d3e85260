"""Times each command and each build hook, on a small and a large input, beside its peer.

Run it with `make bench-commands`. Every build is cold and has no build isolation, unless its row
says otherwise. A time is wall seconds: one run, or the median of five if it is short.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import made_up_projects as made_up
from made_up_records import write_records

Word = str | Path
Row = tuple[str, str, float, str, float | None]  # what, its input, ours, the peer, the peer's time
BACKEND = Path(__file__).resolve().parents[1] / "build_backend"
OURS, SHM_TENSOR = (["-m", name] for name in ("torch_ext_build", "shm_tensor"))
PIP, UV = ["-m", "pip", "-q"], ["-m", "uv", "-q"]
PLAIN = "--no-build-isolation"
SHORT_SECONDS = 1.5


class Bench:
    """A folder with a venv that sees this Python's packages, and empty caches."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "index").mkdir()
        self.reset()

    def reset(self) -> None:
        for name in ("venv", "cache", "out"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", self.folder / "venv"], check=True
        )
        sites = [path for path in sys.path if path.endswith("site-packages")]
        site = next(self.folder.glob("venv/lib/*/site-packages"))
        (site / "base.pth").write_text("\n".join([*sites, str(BACKEND)]))

    def seconds(self, *words: Word) -> float:
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{self.folder}/index", "UV_OFFLINE": "1"}
        env |= {"XDG_CACHE_HOME": f"{self.folder}/cache", "VIRTUAL_ENV": f"{self.folder}/venv"}
        began = time.perf_counter()
        done = subprocess.run(
            [self.folder / "venv/bin/python", *words],
            env={**os.environ, **env, "UV_PYTHON_DOWNLOADS": "never"},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=3600,
        )
        if done.returncode:
            raise SystemExit(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return time.perf_counter() - began

    def repeated(self, *words: Word) -> float:
        """Time a command that does the same work each time."""
        first = self.seconds(*words)
        more = 4 if first < SHORT_SECONDS else 0
        return statistics.median([first, *(self.seconds(*words) for _ in range(more))])

    def build(
        self, files: int, backend: str, *words: Word, is_cold: bool = True, requires: str = ""
    ) -> float:
        """Time a command whose last argument is a new project."""
        if is_cold:
            self.reset()
        return self.seconds(
            *words, made_up.project(self.folder / "ops", files, backend, requires=requires)
        )


def quick(bench: Bench, is_large: bool) -> Iterator[Row]:
    if not is_large:
        yield "`--help`", "", bench.repeated(*OURS, "--help"), "pip", bench.repeated(*PIP, "--help")
        floor = bench.repeated("-c", "import torch")
        for words in (["plan"], ["run", "--", "true"]):
            yield f"`{words[0]}`", "", bench.repeated(*OURS, *words), "`import torch`", floor
        yield (
            "`cache info`",
            "",
            bench.repeated(*OURS, "cache", "info"),
            "pip",
            bench.repeated(*PIP, "cache", "info"),
        )
        yield "`settings`", "", bench.repeated(*OURS, "settings"), "", None
        for name in ("info", "selftest", "doctor"):
            yield f"`shm-tensor {name}`", "", bench.repeated(*SHM_TENSOR, name), "", None
    tensors, ranks = (100_000, 1024) if is_large else (300, 16)
    file = made_up.checkpoint(bench.folder / "model.safetensors", tensors)
    yield (
        "`check-export`",
        f"{tensors:,} tensors",
        bench.repeated(*SHM_TENSOR, "check-export", file, file),
        "",
        None,
    )
    write_records(records := Path(tempfile.mkdtemp(dir=bench.folder)), ranks)
    yield "`explain`", f"{ranks:,} ranks", bench.repeated(*SHM_TENSOR, "explain", records), "", None


def builds(bench: Bench, is_large: bool) -> Iterator[Row]:
    files, plain = 80 if is_large else 1, "setuptools.build_meta"
    size, pip_wheel = (
        f"{files} file{'s' * is_large}",
        [*PIP, "wheel", PLAIN, "--no-deps", "-w", "out"],
    )
    pips = bench.build(files, plain, *pip_wheel)
    wheel = [*OURS, "wheel", PLAIN, "-o", "out"]
    yield "`wheel`", size, bench.build(files, plain, *wheel), "pip", pips
    yield (
        "`wheel`, warm ccache",
        size,
        bench.build(files, plain, *wheel, is_cold=False),
        "pip, cold",
        pips,
    )
    ours = "torch_ext_build.setuptools"
    yield (
        "setup.py hooks, `pip wheel`",
        size,
        bench.build(files, ours, *pip_wheel),
        "setuptools",
        pips,
    )
    for label, words in (
        ("`pip install -e`", [*PIP, "install", PLAIN, "--no-deps", "-e"]),
        ("`uv pip install`", [*UV, "pip", "install", PLAIN, "--no-deps"]),
        ("`uv build`", [*UV, "build", PLAIN, "--wheel", "-o", "out"]),
        ("`uv build --sdist`", [*UV, "build", PLAIN, "--sdist", "-o", "out"]),
    ):
        own, theirs = (bench.build(files, backend, *words) for backend in (ours, plain))
        yield f"setup.py hooks, {label}", size, own, "setuptools", theirs
    own, theirs = (
        bench.build(files, each, *pip_wheel)
        for each in ("torch_ext_build", "scikit_build_core.build")
    )
    yield "CMake hooks, `pip wheel`", size, own, "scikit-build-core", theirs


def isolated(bench: Bench, is_large: bool) -> Iterator[Row]:
    """Build with isolation, from a local index. The peer must install torch for its build."""
    torch = f"torch=={importlib.metadata.version('torch')}"
    fetch = [sys.executable, *PIP, "wheel", "-w", f"{bench.folder}/index"]
    subprocess.run([*fetch, torch, "setuptools", "wheel", "ninja", BACKEND], check=True)
    files, plain = 80 if is_large else 1, "setuptools.build_meta"
    size, pip_wheel = f"{files} file{'s' * is_large}", [*PIP, "wheel", "--no-deps", "-w", "out"]
    pips = bench.build(files, plain, *pip_wheel, requires=f"setuptools ninja {torch}")
    own = bench.build(files, plain, *OURS, "wheel", "-o", "out")
    yield "`wheel`, isolated", size, own, "pip", pips
    own = bench.build(files, "torch_ext_build.setuptools", *pip_wheel, requires="torch-ext-build")
    yield "setup.py hooks, `pip wheel`, isolated", size, own, "setuptools", pips


def stacks(bench: Bench, is_large: bool) -> Iterator[Row]:
    names = made_up.sdists(bench.folder / "index", count := 30 if is_large else 1)
    size, wanted = f"{count} package{'s' * is_large}", [PLAIN, *names]
    bench.reset()
    pips = bench.seconds(*PIP, "install", *wanted)
    bench.reset()
    yield "`install`", size, bench.seconds(*OURS, "install", *wanted), "pip", pips
    for module in bench.folder.glob("venv/lib/*/site-packages/ops*/_C.*"):
        module.unlink()
    shutil.rmtree(bench.folder / "cache")
    yield "`repair`", size, bench.seconds(*OURS, "repair", PLAIN, "--yes"), "pip", pips
    own, pips = (bench.repeated(*tool, "install", *wanted) for tool in (OURS, PIP))
    yield "`install`, nothing to do", size, own, "pip", pips
    yield "`repair`, nothing to do", size, bench.repeated(*OURS, "repair"), "", None
    yield "`check --installed`", size, bench.repeated(*OURS, "check", "--installed"), "", None
    bench.reset()
    pips = bench.seconds(*PIP, "wheel", "--no-deps", "-w", "out", *wanted)
    house = [*OURS, "wheelhouse", "-o", "house", *wanted]
    yield "`wheelhouse`", size, bench.seconds(*house), "pip", pips
    yield "`wheelhouse`, nothing to do", size, bench.repeated(*house), "", None


def wheels(bench: Bench, is_large: bool) -> Iterator[Row]:
    bench.build(1, "setuptools.build_meta", *OURS, "wheel", PLAIN, "-o", "out")
    built, count = next(bench.folder.glob("out/*.whl")), 300 if is_large else 1
    size, pair = f"{count} module{'s' * is_large}", [with_copies(built, count, n) for n in (0, 1)]
    peer = bench.repeated("-m", "auditwheel", "show", pair[0])
    yield "`check`", size, bench.repeated(*OURS, "check", pair[0]), "auditwheel", peer
    yield "`merge`", size, bench.repeated(*OURS, "merge", *pair, "-o", "merged"), "", None


def with_copies(wheel: Path, count: int, other: int) -> Path:
    """Return a wheel with so many copies of a module. With `other`, its stamp names torch 2.4."""
    (copy := wheel.parent / str(other) / wheel.name).parent.mkdir()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED) as new:
        files = {name: old.read(name) for name in old.namelist()}
        if other:
            stamp = json.loads(files["ops/_torch_stamp.json"])
            stamp["torch"]["version"] = "2.4.0"
            files["ops/_torch_stamp.json"] = json.dumps(stamp).encode()
        module, record = (next(n for n in files if n.endswith(end)) for end in (".so", "RECORD"))
        for name in (module.replace("/", f"/m{number}/") for number in range(1, count)):
            files[name] = files[module]
            files[record] += f"{name},,\n".encode()
        for name, content in files.items():
            new.writestr(name, content)
    return copy


def main() -> None:
    groups = {group.__name__: group for group in (quick, builds, isolated, stacks, wheels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=groups)
    parser.add_argument("--size", action="append", choices=("small", "large"))
    arguments = parser.parse_args()
    print("| Interface | Input | Seconds | Peer | Its seconds | Ratio |\n" + "|---" * 6 + "|")
    for name in arguments.only or groups:
        for size in arguments.size or ("small", "large"):
            with tempfile.TemporaryDirectory() as folder:
                for what, given, own, peer, theirs in groups[name](
                    Bench(Path(folder)), size == "large"
                ):
                    beside = f"{peer} | {theirs:.2f} | {own / theirs:.2f}" if theirs else "| |"
                    print(f"| {what} | {given} | {own:.2f} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
