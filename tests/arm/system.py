"""The emulated Arm system: commands in it, and its venvs with real torches."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Any

from backend.support import BACKEND, ROOT, Result, Venv, run
from matrix.environments import UV
from support.megatron_versions import cache_folder

RIG = cache_folder() / "arm"
HERE = Path(__file__).parent
CUDA_TORCH, CPU_TORCH = "2.14.1", "2.8.0"
SECONDS = 2 * 3600
TOOLS = ("setuptools", "wheel", "ninja", "cmake", "scikit-build-core", "numpy", "pytest-timeout")


def on_arm(*command: str | Path, env: Any = None, cwd: Path = RIG, **how: Any) -> Result:
    variables = {"TORCH_EXT_BUILD_CACHE_DIR": RIG / "cache", "CCACHE_DIR": RIG / "ccache"}
    variables |= {"PIP_FIND_LINKS": "", "PIP_CACHE_DIR": RIG / "pip", **(env or {})}
    return run(HERE / "enter", RIG, *command, env=variables, cwd=cwd, seconds=SECONDS, **how)


def with_torch(version: str) -> Venv:
    """Return the cached venv of a torch. This machine's uv unpacks it, as that is faster."""
    venv = Venv(RIG / f"torch-{version}")
    if not (venv.root / "complete").exists():
        shutil.rmtree(venv.root, ignore_errors=True)
        on_arm("python3", "-m", "venv", "--without-pip", venv.root)
        options = ["--python-platform=aarch64-manylinux_2_28", "--python-version=3.11"]
        options += [f"--python={sys.executable}", "--no-cache", "--compile-bytecode"]
        run(UV, "pip", "install", *options, "--target", venv.site, f"torch=={version}", "pip")
        on_arm(venv.python, "-m", "pip", "install", *TOOLS, "build", "rich", "tomli-w")
        (venv.root / "complete").touch()
    return venv


def copy_of(version: str, root: Path) -> Venv:
    """Return a venv with its own copy of a torch, made of hard links."""
    base = with_torch(version)
    shutil.rmtree(root, ignore_errors=True)
    on_arm("python3", "-m", "venv", "--without-pip", root)
    run("cp", "--archive", "--link", "--force", f"{base.site}/.", Venv(root).site)
    return Venv(root)


def variables(venv: Venv, *, is_cross: bool = True) -> dict[str, str]:
    """Return the variables of an activated venv. `is_cross` chooses x86's cross compilers."""
    folders = [venv.python.parent, with_torch(CUDA_TORCH).python.parent, *["/fast"] * is_cross]
    return {"ARM_PATH": ":".join(map(str, folders))}


def command(venv: Venv, *words: str | Path, env: Any = None, is_cross=True, **how: Any) -> Result:
    """Run torch-ext-build with a venv's own Python."""
    given = {"PYTHONPATH": BACKEND, **variables(venv, is_cross=is_cross), **(env or {})}
    result = on_arm(venv.python, "-m", "torch_ext_build", *words, env=given, **how)
    print(result.text)
    return result


def in_guest(*words: str | Path) -> Result:
    """Run a command on the kernel with pages of 64 KiB."""
    return run(HERE / "guest", RIG, *words, cwd=ROOT, seconds=SECONDS)
