"""The checksum kernel."""

import os
import shutil
import subprocess
import sys

import pytest

from shm_tensor._native.extension import _C
from support.gpu import needs_gpu

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(not hasattr(_C, "launch_copy_checksum"), reason="built without CUDA code"),
]

KERNEL = """
import torch, shm_tensor
for size in (1, 15, 4096, (1 << 24) + 9):
    for start in (0, 3):
        source = torch.randint(256, (start + size,), dtype=torch.uint8, device="cuda")[start:]
        copy, total = torch.zeros_like(source), torch.zeros(1, dtype=torch.int64, device="cuda")
        addresses = copy.data_ptr(), source.data_ptr()
        assert shm_tensor._C.launch_copy_checksum(*addresses, size, total.data_ptr(), 0) == 0
        assert total.item() % 2**64 == shm_tensor._C.checksum(source) and torch.equal(copy, source)
"""


@pytest.mark.parametrize("tool", [None, "memcheck", "racecheck"])
def test_the_kernel_copies_and_gives_the_cpus_checksum(tool):
    if tool and not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"] if tool else []
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(
        [*sanitizer, sys.executable, "-c", KERNEL], env=environment, check=True, timeout=500
    )
