"""Times `torch-ext-build wheel` beside `pip wheel --no-build-isolation`, on the same sdists.

Run it with a Python that has a CUDA torch, pip, setuptools and ninja, and with ccache on PATH.
All the projects take two to three hours on 2 cores.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

BACKEND = Path(__file__).resolve().parents[1] / "build_backend"
OURS = [sys.executable, "-m", "torch_ext_build"]
SECONDS_PER_BUILD = 3 * 3600
# Without these, the real projects download a wheel.
FORCE_BUILD = {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE", "NVTE_PYTORCH_FORCE_BUILD": "TRUE"}
SETUP = """
from glob import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
module = CppExtension("ops", sorted(glob("*.cpp")))
setup(name="ops", version="1", ext_modules=[module], cmdclass={"build_ext": BuildExtension})
"""
OPERATOR = """#include <torch/extension.h>
torch::Tensor scale@N@(const torch::Tensor& x) {
  TORCH_CHECK(x.is_contiguous(), "not contiguous: ", x.strides());
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "scale", [&] {
    const auto* from = x.data_ptr<scalar_t>();
    auto* to = y.data_ptr<scalar_t>();
    for (int64_t i = 0; i < x.numel(); ++i) to[i] = from[i] * @N@;
  });
  return y;
}
"""
BINDING = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", scale0); }\n'


@dataclass(frozen=True)
class Project:
    files: int = 0  # of a generated project
    requirement: str = ""  # of a real one
    archs: str = ""


PROJECTS = {
    "one-file": Project(files=1),
    "eight-files": Project(files=8),
    "causal-conv1d": Project(requirement="causal-conv1d==1.7.0", archs="8.0"),
    "transformer-engine-torch": Project(requirement="transformer-engine-torch==2.12.0"),
}
AS_PIP_COMPILES = ("-Ctorch.precompile-headers=false", "-Ctorch.debug-info=true")


@dataclass(frozen=True)
class Measure:
    cpu_seconds: float
    wall_seconds: float
    peak_bytes: int
    symbols: list[str] = field(repr=False)


def memory_below(root: int) -> int:
    """Return the bytes that a process and its descendants hold, apart from mapped files."""
    total, pending = 0, [str(root)]
    for pid in pending:
        with contextlib.suppress(OSError):
            _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
            total += (resident - shared) * resource.getpagesize()
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pending += children.read_text().split()
    return total


def exported_symbols(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.endswith(".so")]
        binaries = [archive.extract(name, wheel.parent) for name in names]
    nm = ["nm", "--dynamic", "--defined-only", "--just-symbols", *binaries]
    return sorted(subprocess.check_output(nm, text=True, timeout=600).split())


class Bench:
    """Builds in one folder, which also keeps each result, so that a stopped run can go on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environ = {
            **os.environ,
            **FORCE_BUILD,
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": str(BACKEND),
            "MAX_JOBS": str(len(os.sched_getaffinity(0))),
            "TORCH_EXT_BUILD_PYTHON": sys.executable,
        }
        # pip gets the same toolkit, in the layout that torch expects.
        toolkit = [*OURS, "toolkit", f"-Ctorch.cache-dir={folder / 'pip-toolkit'}"]
        began = time.monotonic()
        view = subprocess.check_output(toolkit, env=self.environ, text=True, timeout=600)
        self.toolkit_seconds = time.monotonic() - began
        self.pips = {**self.environ, "CUDA_HOME": view.strip(), "CCACHE_DISABLE": "1"}

    def sdist(self, name: str) -> Path:
        project, folder = PROJECTS[name], self.folder / name / "sdist"
        if not folder.exists() and project.requirement:
            options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary=:all:"]
            download = [sys.executable, "-m", "pip", "download", *options, "-d", str(folder)]
            subprocess.run([*download, project.requirement], env=self.pips, check=True, timeout=900)
        elif not folder.exists():
            (source := folder.with_name("ops-1")).mkdir(parents=True)
            (source / "setup.py").write_text(SETUP)
            for number in range(project.files):
                text = OPERATOR.replace("@N@", str(number)) + BINDING * (number == 0)
                (source / f"op{number}.cpp").write_text(text)
            shutil.make_archive(str(folder / "ops-1"), "gztar", source.parent, source.name)
        return next(folder.glob("*.tar.gz"))

    def other_venv(self) -> Path:
        """Return the Python of a second venv, with its own copy of every package."""
        venv = self.folder / "other-venv"
        if not venv.exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
            site = next(venv.glob("lib/*/site-packages"))
            shutil.copytree(sysconfig.get_path("platlib"), site, dirs_exist_ok=True)
        return venv / "bin/python"

    def pip(self, name: str) -> Measure:
        options = ["--no-build-isolation", "--no-deps", "--no-cache-dir", str(self.sdist(name))]
        return self._measure(
            name, "pip", [sys.executable, "-m", "pip", "wheel", *options, "-w"], {}
        )

    def ours(self, name: str, work: str, source: Path, *settings: str, ccache: str) -> Measure:
        """Build with an empty cache of our own, and with the compiler cache of that name."""
        cache = f"-Ctorch.cache-dir={self.folder / name / ccache / work}"
        command = [*OURS, "wheel", "--no-isolation", str(source), cache, *settings, "-o"]
        return self._measure(name, work, command, {"CCACHE_DIR": f"{self.folder / name / ccache}"})

    def _measure(self, name: str, work: str, command: list[str], env: Mapping[str, str]) -> Measure:
        out = self.folder / name / "results" / work
        if not (result := out / "measure.json").exists():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir(parents=True)
            environ = {**(self.pips if work == "pip" else self.environ), **env}
            cpu, wall, peak = run_measured([*command, str(out)], environ, out / "log")
            symbols = exported_symbols(next(out.glob("*.whl")))
            result.write_text(json.dumps(asdict(Measure(cpu, wall, peak, symbols))))
            print(f"{name}, {work}: {cpu:.0f} s of CPU", file=sys.stderr)
        return Measure(**json.loads(result.read_text()))


def run_measured(command: list[str], env: Mapping[str, str], log: Path) -> tuple[float, float, int]:
    before, began, peak = os.times(), time.monotonic(), 0
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=env, stdout=file, stderr=file) as job,
    ):
        while job.poll() is None:
            peak = max(peak, memory_below(job.pid))
            time.sleep(0.2)
            if time.monotonic() - began > SECONDS_PER_BUILD:
                job.terminate()
    if job.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{os.fsdecode(log.read_bytes())[-4000:]}")
    after = os.times()
    cpu = after.children_user + after.children_system
    return cpu - before.children_user - before.children_system, time.monotonic() - began, peak


def our_builds(bench: Bench, name: str) -> Iterator[tuple[str, Measure]]:
    """Build the project in each of our ways, and yield each way's name and measure."""
    project, sdist = PROJECTS[name], bench.sdist(name)
    archs = [f"-Ctorch.archs={project.archs}"] if project.archs else []
    cold = bench.ours(name, "cold", sdist, *archs, ccache="shared")
    yield f"cold, for {project.archs}" if archs else "cold", cold
    if project.files != 1:
        python = f"-Ctorch.python={bench.other_venv()}"
        warm = bench.ours(name, "warm", sdist, *archs, python, ccache="shared")
        yield "another venv, warm ccache", warm
    if archs:
        fewer = bench.ours(name, "fewer", sdist, *archs, *AS_PIP_COMPILES, ccache="apart")
        yield f"cold, for {project.archs}, with -g and plain headers", fewer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="*", metavar="PROJECT", help=", ".join(PROJECTS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work there, or go on there")
    arguments = parser.parse_args()
    names = arguments.projects or list(PROJECTS)
    if unknown := set(names) - set(PROJECTS):
        parser.error(f"there is no project {unknown.pop()}")
    if not shutil.which("ccache"):
        parser.error("ccache is not on PATH")

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((arguments.keep or Path(scratch)).resolve())
        pips = {name: bench.pip(name) for name in names}
        print(f"torch {importlib.metadata.version('torch')}")
        print(f"`toolkit`: {bench.toolkit_seconds:.1f} s\n")
        print("| Project | Build | CPU s | Wall s | Peak GiB | Ratio | Exported symbols |")
        print("|---" * 7 + "|")
        for name, pip in pips.items():
            for work, each in [("pip", pip), *our_builds(bench, name)]:
                ratio = each.cpu_seconds / pip.cpu_seconds
                # nvcc names what is private to a file after the file's full path.
                own, theirs = (
                    {re.sub("_[0-9a-f]{8}", "", s) for s in m.symbols} for m in (each, pip)
                )
                symbols = f"{len(own)}{f', {len(own ^ theirs)} DIFFER' if own != theirs else ''}"
                print(
                    f"| {name} | {work} | {each.cpu_seconds:.0f} | {each.wall_seconds:.0f} "
                    f"| {each.peak_bytes / 2**30:.1f} | {ratio:.2f} | {symbols} |"
                )


if __name__ == "__main__":
    main()
