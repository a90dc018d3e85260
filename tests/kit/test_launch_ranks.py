"""Real ranks, started by hand and by torchrun."""

import json
import re
import sys

import pytest
from kit.processes import HERE, assert_all_say, loopback, ranks, run_together, torchrun

JOB = HERE / "launch_job.py"


def job(way, environments, **keywords):
    return run_together([sys.executable, JOB, way, json.dumps(keywords)], environments)


@pytest.mark.slow
def test_a_wrong_world_size_under_torchrun_is_named_at_once_and_at_the_timeout():
    outcome = torchrun(JOB, "hooked", json.dumps({"world_size": 8, "timeout": 2}))
    cause = "the argument world_size=8 contradicts WORLD_SIZE=2"
    assert_all_say([outcome], f"shm-tensor: warning: {cause}", succeed=False)
    assert re.search(
        f"gave up after 2 s: missing ranks .*-7 in a world of 8; {cause}", outcome.text
    )


def test_torchrun_inside_one_slurm_task_forms_its_group():
    outcome = torchrun(JOB, "checked", SLURM_PROCID=0, SLURM_NTASKS=1)
    assert_all_say([outcome], "rank 1 of 2 summed 3")


def test_slurms_variables_alone_form_a_group_and_again_after_it_is_destroyed():
    shared = {**loopback(), "SLURM_NTASKS": 2, "ROUNDS": 2}
    tasks = [{**shared, "SLURM_PROCID": 0, "LATE_BY": 1}, {**shared, "SLURM_PROCID": 1, "PAUSE": 1}]
    for rank, outcome in enumerate(job("checked", tasks)):
        assert outcome.status == 0, outcome.text
        assert outcome.text.count(f"rank {rank} of 2 summed 3") == 2


def test_open_mpis_variables_alone_form_a_group_through_a_file(tmp_path):
    tasks = [{"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": rank} for rank in (0, 1)]
    assert_all_say(job("hooked", tasks, init_method=f"file://{tmp_path}/store"), "of 2 summed 3")


@pytest.mark.slow
def test_ranks_that_never_start_are_named_on_those_that_did():
    first, second = job("checked", ranks(5, present=(0, 2)), timeout=8)
    assert_all_say([first, second], "missing ranks 1, 3-4 in a world of 5", succeed=False)
    assert "shm-tensor: rank 0 has waited" in first.text


def test_ranks_spawned_inside_one_slurm_task_use_their_own_numbers(tmp_path):
    script = tmp_path / "spawning.py"
    script.write_text(
        "import torch, shm_tensor\n"
        "def work(rank):\n"
        "    shm_tensor.init_distributed('gloo', rank=rank, world_size=2)\n"
        "    torch.distributed.barrier()\n"
        "    print(f'joined as {torch.distributed.get_rank()}')\n"
        "    torch.distributed.destroy_process_group()\n"
        "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')\n"
    )
    task = {**loopback(), "SLURM_PROCID": 0, "SLURM_NTASKS": 1}
    assert_all_say(run_together([sys.executable, script], [task]), "joined as 1")
