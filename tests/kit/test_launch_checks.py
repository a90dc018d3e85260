"""What is refused, and what is warned of. Slurm and Open MPI appear here only as variables."""

import os
import pickle
import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from kit.processes import LAUNCHER_VARIABLE, free_port
from torch.distributed import device_mesh, distributed_c10d

from shm_tensor import ShmTensorError, Timeout, init_distributed
from shm_tensor._checks.launch import check_every_init, launch_problems, launch_variables, problems

BRIEFLY = timedelta(seconds=1)
LOCAL = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
REMOTE = "MASTER_ADDR=node0 MASTER_PORT=29500"


def variables(text):
    return dict(word.split("=") for word in text.split(" ") if word)


def resolve_without_a_name_server(host, port, *_, resolve=socket.getaddrinfo):
    host = "127.0.0.1" if host == b"in+hosts" else host
    return resolve(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    for name in filter(LAUNCHER_VARIABLE.match, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(problems, "_shown", set())
    monkeypatch.setattr(socket, "getaddrinfo", resolve_without_a_name_server)

    def set_variables(text):
        for name, value in variables(text.replace("29500", str(free_port()))).items():
            monkeypatch.setenv(name, value)

    yield set_variables
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ("SLURM_PROCID=3 SLURM_NTASKS=4", {"world_size": 2}, "=2 contradicts SLURM_NTASKS=4"),
        (
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4",
            {"world_size": 1},
            "world_size=1 contradicts OMPI_COMM_WORLD_SIZE=4",
        ),
        (
            "",
            {"rank": 3, "world_size": 2},
            "rank=3 is outside the world: the argument world_size=2",
        ),
        ("", {"rank": 0, "world_size": 0}, "world_size=0 leaves no room"),
        ("", {"rank": "0", "world_size": 2}, "rank='0' is not an int"),
        ("", {}, "no launcher has set RANK or WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2", {"timeout": 30}, "timeout=30 is not a timedelta"),
        ("RANK=0 WORLD_SIZE=2", {"init_method": "tcp://127.0.0.1"}, "lacks a host or a valid port"),
        ("RANK=1 WORLD_SIZE=2", {"world_size": 1}, "contradicts WORLD_SIZE=2.*RANK=1 is outside"),
        ("RANK=0 WORLD_SIZE=2", {"init_method": "tcp://127.0.0.1:0"}, "port 0 stands for any"),
    ],
)
def test_arguments_that_cannot_work_are_refused(launch, environment, arguments, message):
    launch(f"{LOCAL} {environment}")
    with pytest.raises(ShmTensorError, match=message):
        init_distributed("gloo", **{"timeout": BRIEFLY, **arguments})
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("RANK=3 WORLD_SIZE=2", "RANK=3 is outside the world: WORLD_SIZE=2"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=-1 is outside the world"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 WORLD_SIZE=16", "WORLD_SIZE=16 contradicts SLURM_NTASKS=2"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=0", "RANK=0 contradicts SLURM_PROCID=1"),
        ("RANK=0 WORLD_SIZE=8(x2)", "WORLD_SIZE='8(x2)' is not a whole number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node[01-04]", "is not one host name"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1:29500", "is not one host name"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost\r", r"MASTER_ADDR='localhost\r' is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=99999", "MASTER_PORT=99999 is not a port"),
        ("RANK=1 WORLD_SIZE=2 MASTER_PORT=0", "2 ranks cannot meet at it"),
        ("RANK=1 WORLD_SIZE=2 MASTER_PORT=$PORT", "MASTER_PORT='$PORT' is not a whole number"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 MASTER_ADDR=", "scontrol show hostnames"),
    ],
)
def test_variables_that_cannot_work_are_listed_and_refused(launch, environment, message):
    launch(f"{LOCAL} {environment}")
    (problem,) = launch_problems(os.environ)
    assert problem.level == "failure" and message in str(problem)
    with pytest.raises(ShmTensorError) as refusal:
        init_distributed("gloo", timeout=BRIEFLY)
    assert (refusal.value.cause, refusal.value.remedy) == (problem.cause, problem.remedy)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("SLURM_PROCID=11 SLURM_NTASKS=16 RANK=0 WORLD_SIZE=16", "RANK=0 contradicts SLURM_PROCID"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=1 WORLD_SIZE=16", "=16 contradicts SLURM_NTASKS=2"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_NNODES=2", "several nodes (SLURM_NNODES=2)"),
        ("RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=LocalHost", "LOCAL_WORLD_SIZE=2"),
        (
            "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
            "MASTER_ADDR=::1",
            "MASTER_ADDR=::1 points each node at itself",
        ),
    ],
)
def test_variables_that_may_be_meant_are_only_warned_of(environment, message):
    (problem,) = launch_problems(variables(f"{LOCAL} {environment}"))
    assert problem.level == "warning" and message in problem.cause and problem.remedy


def test_a_wrong_world_size_is_named_at_once_and_at_the_timeout(launch, capsys):
    launch(f"{LOCAL} RANK=0 WORLD_SIZE=2")
    cause = "the argument world_size=8 contradicts WORLD_SIZE=2"
    with pytest.raises(Timeout, match=f"missing ranks 1-7 in a world of 8; {cause}") as timeout:
        init_distributed("gloo", world_size=8, timeout=BRIEFLY)
    assert capsys.readouterr().err.startswith(f"shm-tensor: warning: {cause}")
    assert "Leave the argument out" in timeout.value.remedy
    assert isinstance(timeout.value, dist.DistStoreError)
    copy = pickle.loads(pickle.dumps(timeout.value))
    assert isinstance(copy, Timeout) and copy.cause == timeout.value.cause


def test_what_is_usual_in_a_healthy_launch_is_named_only_once_ranks_are_missing(launch, capsys):
    launch(f"{LOCAL} RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1")
    with pytest.raises(Timeout, match=r"missing rank 1 .* points each node at itself"):
        init_distributed("gloo", timeout=BRIEFLY)
    first = capsys.readouterr().err.splitlines()[0]
    assert "rank 0 has waited" in first and "points each node at itself" in first


def test_the_variable_turns_off_all_but_the_defaults(launch, capsys):
    launch(f"{LOCAL} SLURM_PROCID=0 SLURM_NTASKS=4 SHM_TENSOR_LAUNCH_CHECK=off")
    init_distributed("gloo", world_size=1)
    assert dist.get_rank() == 0 and capsys.readouterr().err == ""


def test_a_misspelled_switch_leaves_the_check_on_and_stops_no_launch(launch, capsys):
    launch(f"{LOCAL} RANK=0 WORLD_SIZE=4 SHM_TENSOR_LAUNCH_CHECK=quiet")
    init_distributed("gloo", world_size=1)
    switch, finding = capsys.readouterr().err.splitlines()
    assert "SHM_TENSOR_LAUNCH_CHECK: 'quiet' is not one of" in switch and "contradicts" in finding


@pytest.mark.parametrize(
    "environment",
    [
        "",
        "SLURM_PROCID=0 SLURM_NTASKS=1",
        f"{LOCAL} RANK=0 WORLD_SIZE=1 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_TASK_PID=9",
        f"{LOCAL} RANK=0 WORLD_SIZE=1 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290",
        f"{LOCAL} RANK=1\r WORLD_SIZE=02 LOCAL_WORLD_SIZE=2 SLURM_PROCID=",
        f"{REMOTE} RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none "
        "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_NNODES=2",
        f"{REMOTE} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2",
        f"{LOCAL} WORLD_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=16 "
        "SLURM_STEP_NUM_NODES=1 SLURM_JOB_NUM_NODES=2",
        "RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=fd00::1 MASTER_PORT=29500",
        "RANK=1 WORLD_SIZE=2 MASTER_ADDR=in+hosts MASTER_PORT=29500",
        f"{REMOTE} SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_NNODES=2 RANK=11 WORLD_SIZE=16",
    ],
    ids=[
        "none",
        "one-task",
        "sbatch",
        "salloc",
        "loose",
        "srun-torchrun",
        "mpirun",
        "step",
        "ipv6",
        "odd-name",
        "srun-deepspeed",
    ],
)
def test_usual_launches_have_no_problem(environment):
    assert launch_problems(variables(environment)) == []


def test_only_the_launchers_own_variables_are_shown():
    environment = variables("RANK=1 SLURM_NTASKS=2 SLURM_JWT=a OMPI_MCA_key=b HF_TOKEN=c")
    assert launch_variables(environment) == {"RANK": "1", "SLURM_NTASKS": "2"}


def test_a_scripts_own_call_is_checked_however_it_is_spelled(launch, monkeypatch):
    for module in (dist, distributed_c10d, device_mesh):
        monkeypatch.setattr(module, "init_process_group", module.init_process_group)
    check_every_init()
    once = dist.init_process_group
    check_every_init()
    assert dist.init_process_group is once
    launch(f"{LOCAL} RANK=0 WORLD_SIZE=1")
    with pytest.raises(ShmTensorError, match="rank=8 is outside"):
        dist.init_process_group("gloo", "env://", BRIEFLY, 1, 8)
    with pytest.raises(ShmTensorError, match="rank=8 is outside"):
        distributed_c10d.init_process_group(backend="gloo", timeout=BRIEFLY, rank=8)
    init_distributed("gloo")
    assert dist.get_world_size() == 1


def test_a_private_group_of_one_may_ignore_the_launcher(launch):
    launch("RANK=1 WORLD_SIZE=2")
    init_distributed("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.get_world_size() == 1


def test_missing_ranks_are_named_before_the_timeout_and_at_it(capsys):
    store = dist.HashStore()
    for rank in (5, 2):
        with pytest.raises(Timeout):
            init_distributed("gloo", store=store, rank=rank, world_size=8, timeout=BRIEFLY / 3)
    capsys.readouterr()
    with pytest.raises(Timeout, match="missing ranks 0-1, 3-4, 6-7 in a world of 8, and rank 2 ar"):
        init_distributed("gloo", store=store, rank=2, world_size=8, timeout=BRIEFLY)
    assert "rank 2 has waited 0 of 1 s: missing ranks 0-1" in capsys.readouterr().err


def test_an_absent_rank_0_is_named(launch, capsys):
    launch(f"{LOCAL} RANK=1 WORLD_SIZE=2")
    start = time.monotonic()
    with pytest.raises(Timeout, match=r"rank 0 has not opened the store at 127\.0\.0\.1"):
        init_distributed("gloo", timeout=2 * BRIEFLY)
    assert 1 <= time.monotonic() - start < 20
    assert "rank 0 has not opened" in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        launch(f"{LOCAL} RANK=0 WORLD_SIZE=2 MASTER_PORT={other_job.getsockname()[1]}")
        with pytest.raises(ShmTensorError, match="no other job has the port"):
            init_distributed("gloo", timeout=BRIEFLY)
