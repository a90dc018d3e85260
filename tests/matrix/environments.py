"""Venvs with real torches, kept outside the tree and made when they are missing."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from backend.support import TOOLS, Venv, only, run
from support.megatron_versions import cache_folder

BUILD_TOOLS = ("pip", "setuptools", "ninja", "cmake", "pybind11", "scikit-build-core", "numpy")
CPU_TORCH = "2.13.0"
CUDA_13_TORCH = "2.14.1"
NEWEST = "newest"
UV = TOOLS / "uv"


def find_python(version: str) -> Path:
    candidates = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        versions = Path(run("pyenv", "root").stdout.strip()) / "versions"
        candidates += map(str, sorted(versions.glob(f"{version}.*/bin/python")))
    for python in filter(None, candidates):
        # A pyenv shim exists even for a version that is not selected, and then fails.
        if not subprocess.run([python, "-V"], capture_output=True, timeout=60).returncode:
            return Path(python)
    run(UV, "python", "install", version)
    return Path(run(UV, "python", "find", version).stdout.strip())


@functools.cache
def with_torch(version: str, python: str | None = None) -> Venv:
    """The cached venv for a torch version, on this Python or on the one named."""
    if python is None and _torch_in(Venv(Path(sys.prefix))) == version:
        return Venv(Path(sys.prefix))
    venv = Venv(cache_folder() / f"{f'py{python}-' if python else ''}torch-{version}")
    if not venv.python.exists():
        Venv.create(venv.root, find_python(python) if python else sys.executable)
    if version == NEWEST:
        run(
            UV,
            "pip",
            "install",
            "-p",
            venv.python,
            "--upgrade-package=torch",
            "torch",
            *BUILD_TOOLS,
        )
    elif _torch_in(venv) != version:
        install = (sys.executable, "-m", "pip", "--python", venv.python, "install")
        run(*install, f"torch=={version}", *BUILD_TOOLS)
    return venv


def _torch_in(venv: Venv) -> str | None:
    records = venv.site.glob("torch-*.dist-info/RECORD")
    names = (record.parent.name.removesuffix(".dist-info") for record in records)
    return next((name.removeprefix("torch-").partition("+")[0] for name in names), None)


def throwaway(base: Venv, root: Path) -> Venv:
    """A new venv that sees the packages of `base`, so that installs leave `base` as it is."""
    return Venv.create(root, base.python).see(base.site)


def activated(venv: Venv) -> dict[str, str]:
    """The variables that the venv's activation sets."""
    path = os.pathsep.join([str(venv.python.parent), os.environ["PATH"]])
    return {"VIRTUAL_ENV": str(venv.root), "PATH": path}


def sdist(requirement: str, cuda_13: dict[str, str]) -> Path:
    folder = cache_folder() / "sdists" / requirement
    if not list(folder.glob("*.tar.gz")):
        # pip runs setup.py even to download, and some of these need a CUDA torch for that.
        options = ("--no-deps", "--no-build-isolation", "--no-binary=:all:", "-d", folder)
        with_torch(CUDA_13_TORCH).pip("download", *options, requirement, env=cuda_13)
    return only(folder, "*.tar.gz")


def published_wheel(requirement: str) -> Path:
    folder = cache_folder() / "wheels" / requirement
    if not list(folder.glob("*.whl")):
        options = ("--no-deps", "--only-binary=:all:", "-d", folder)
        run(sys.executable, "-m", "pip", "download", *options, requirement)
    return only(folder, "*.whl")
