"""The checks from the source tree, which has no compiled module."""

import sys

import torch
from kit.processes import assert_all_say, ranks, run_together
from safetensors.torch import save_file

from support.commands import ROOT, python
from support.megatron_versions import megatron_path

SOURCES = ROOT / "python"


def test_the_launch_check_and_the_checkpoint_patch_work():
    script = (
        "import sys, shm_tensor, shm_tensor.megatron\n"
        "shm_tensor.init_distributed('gloo')\n"
        "changes = shm_tensor.megatron.patch_checkpointing()\n"
        "print(len(changes), 'changed; compiled:', 'shm_tensor._C' in sys.modules)\n"
    )
    environments = ranks(1, PYTHONPATH=f"{SOURCES}:{megatron_path('0.12.3')}")
    outcomes = run_together([sys.executable, "-c", script], environments)
    assert_all_say(outcomes, "1 changed; compiled: False")


def test_check_export_works_with_the_standard_library_alone(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    command = ("-S", "-m", "shm_tensor", "check-export", tmp_path, tmp_path)
    assert "has every weight" in python(*command, PYTHONPATH=str(SOURCES)).stdout


def test_a_command_that_needs_the_build_says_how_to_get_one():
    result = python("-S", "-m", "shm_tensor", "selftest", check=False, PYTHONPATH=str(SOURCES))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "has not been built. Run `pip install .`" in line
