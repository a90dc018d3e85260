"""The README's commands for Megatron's native stack, as written."""

import pytest

from backend.support import ROOT, run
from matrix.environments import CUDA_13_TORCH, activated
from stack.targets import SECONDS, VARIABLES, copy_of
from support.manual import manual_block


@pytest.mark.timeout(SECONDS)
def test_the_stack_is_installed(tmp_path):
    venv = copy_of(CUDA_13_TORCH, tmp_path / "venv")
    # The copy has pip's package and not its command.
    commands = 'pip() { python -m pip "$@"; }\n' + manual_block("README.md", "causal-conv1d")
    run("bash", "-ec", commands, cwd=ROOT, env=activated(venv) | VARIABLES, seconds=SECONDS)
    venv.execute("import torch, causal_conv1d_cuda, grouped_gemm_backend, mamba_ssm")
