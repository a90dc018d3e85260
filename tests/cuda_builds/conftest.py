"""Builds with the machine's nvcc 13 and a real CUDA torch: `make test-cuda-build`."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from backend.projects import Tiny
from backend.support import TOOLS
from matrix.environments import CUDA_13_TORCH, throwaway, with_torch


@pytest.fixture
def tiny(tmp_path: Path) -> Tiny:
    env = {name: os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ}
    env |= {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    return Tiny(tmp_path / "tiny", throwaway(with_torch(CUDA_13_TORCH), tmp_path / "venv"), env)
