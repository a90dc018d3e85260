"""The venvs of the stack's tests, and the commands that run in them."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from backend.support import Result, Venv, cli, run
from matrix.environments import CUDA_13_TORCH, with_torch
from support.megatron_versions import cache_folder

CUDA_12_TORCH = "2.8.0"
TORCHES = (CUDA_13_TORCH, CUDA_12_TORCH)
HOME = cache_folder() / "stack"
ARCH = "8.0"
SECONDS = 3 * 3600
VARIABLES = {"TORCH_EXT_BUILD_CACHE_DIR": HOME / "cache", "TORCH_EXT_BUILD_ARCHS": ARCH}


def copy_of(torch: str, root: Path) -> Venv:
    """Return a venv with its own copy of a torch, made of hard links."""
    base, venv = with_torch(torch), Venv.create(root)
    run("cp", "--archive", "--link", "--force", f"{base.site}/.", venv.site)
    return venv


def target(torch: str) -> Venv:
    root = HOME / f"torch-{torch}"
    if not (root / "complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        copy_of(torch, root)
        (root / "complete").touch()
    return Venv(root)


def command(name: str, venv: Venv, *arguments: str, env: Any = None, **how: Any) -> Result:
    variables = {**VARIABLES, **(env or {})}
    result = cli(name, venv.setting, *arguments, env=variables, seconds=SECONDS, **how)
    print(result.text)
    return result
