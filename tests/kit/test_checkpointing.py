"""Real megatron-core releases on this torch. Other torches are in tests/matrix."""

import sys

import pytest
from kit.processes import HERE, assert_all_say, ranks, run_together

from shm_tensor import ShmTensorError
from shm_tensor.megatron import patch_checkpointing
from support.megatron_versions import LATEST, NEWEST, megatron_path

TRIAL = "from shm_tensor.cli.doctor.checkpoint_trial import try_checkpoint; try_checkpoint()"


def job(version, folder, *steps):
    command = [sys.executable, HERE / "checkpoint_job.py", folder, *steps]
    return run_together(command, ranks(1, PYTHONPATH=megatron_path(version)))


@pytest.mark.slow
def test_the_trial_fails_as_a_real_save_would_until_it_is_patched():
    script = (
        f"try:\n    {TRIAL}\nexcept RuntimeError as error:\n    print('unpatched:', error)\n"
        f"from shm_tensor.megatron import patch_checkpointing; patch_checkpointing(); {TRIAL}"
    )
    outcomes = run_together(
        [sys.executable, "-c", script], [{"PYTHONPATH": megatron_path("0.12.3")}]
    )
    assert_all_say(outcomes, "unpatched: Worker failure: _write_item() missing 1 required")


@pytest.mark.slow
def test_every_way_to_save_is_cured_and_a_newer_megatron_loads_the_result(tmp_path):
    ways = ("sync", "forked", "spawned")
    assert_all_say(job("0.12.3", tmp_path, "patch", *ways), "1 changes: ['FileSystemWriterAsync")
    loads = [f"load-{way}" for way in ways]
    assert_all_say(job(NEWEST, tmp_path, *loads, "patch"), "0 changes")


def test_a_megatron_without_a_writer_of_its_own_needs_no_patch_and_passes_the_trial():
    script = (
        "import support.megatron_needs; from shm_tensor.megatron import patch_checkpointing;"
        f"changes = patch_checkpointing(); {TRIAL}; print('saved after', changes)"
    )
    path = f"{megatron_path(LATEST)}:{HERE.parent}"
    outcomes = run_together([sys.executable, "-c", script], [{"PYTHONPATH": path}])
    assert_all_say(outcomes, "saved after []")


def test_an_absent_megatron_is_named_with_its_remedy():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "megatron"]:
            patch.delitem(sys.modules, name)
        patch.setattr(sys, "path", [])
        with pytest.raises(ShmTensorError, match=r"No module named 'megatron'.*Install megatron"):
            patch_checkpointing()
