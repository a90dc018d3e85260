"""Compiles an operator while it runs, as training scripts do.

torch-ext-build run -- python examples/run_time_compile.py
"""

from pathlib import Path

import torch
from torch.utils.cpp_extension import load

source = Path(__file__).parent / "cmake_extension/csrc/ops.cpp"
load("scaled_add", [str(source)], is_python_module=False)
print(torch.ops.scaled_add.scaled_add(2, torch.ones(2), torch.ones(2)))
