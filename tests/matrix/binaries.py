"""What a built module holds, as NVIDIA's own tool reports it."""

from __future__ import annotations

import re
from pathlib import Path

from backend.support import only, run
from matrix.environments import CUDA_13_TORCH, with_torch


def gpu_code_in(module: Path) -> set[str]:
    """Names such as sm_90a for machine code, and compute_90a for PTX."""
    cuobjdump = only(with_torch(CUDA_13_TORCH).site, "triton/backends/nvidia/bin/cuobjdump")
    found: set[str] = set()
    for option, kind in (("--list-elf", "sm"), ("--list-ptx", "compute")):
        listing = run(cuobjdump, option, module).stdout
        found |= {f"{kind}_{arch}" for arch in re.findall(r"\.sm_(\w+)\.(?:cubin|ptx)", listing)}
    return found
