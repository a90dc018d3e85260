"""Launches that plain torch accepts: each is run with it, and then with the check."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from kit.processes import LAUNCHER_VARIABLE, Outcome, assert_all_say, free_port

from shm_tensor import Timeout
from shm_tensor._checks.launch import check_every_init, waiting

LIMIT = timedelta(seconds=20)
LOCAL = "MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
PAIR = [f"{LOCAL} WORLD_SIZE=2 RANK={rank}" for rank in (0, 1)]


def join(**keywords):
    dist.init_process_group("gloo", **{"timeout": LIMIT, **keywords})
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()


def be_a_rank(variables, body, is_checked, log):
    """Runs in a fork, which saves each rank the import of torch."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(40)
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
        for name in filter(LAUNCHER_VARIABLE.match, list(os.environ)):
            del os.environ[name]
        os.environ.update((word.split("=") for word in variables.split()), GLOO_SOCKET_IFNAME="lo")
        if is_checked:
            check_every_init()
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


@pytest.fixture
def launch(tmp_path_factory):
    def launch(environments, body, checked):
        folder, port, children = tmp_path_factory.mktemp("launch"), free_port(), {}
        for index, variables in enumerate(environments):
            log = folder / f"{index}.log"
            if (pid := os.fork()) == 0:
                os.chdir(folder)
                be_a_rank(variables.format(port=port), body, index in checked, log)
            children[pid] = log
        return [Outcome(os.waitpid(pid, 0)[1], log.read_text()) for pid, log in children.items()]

    return launch


@pytest.fixture
def under_torchrun(monkeypatch):
    """Yields the variables of a torchrun's ranks. Other ranks have 1 s to come, and not 90."""
    monkeypatch.setattr(waiting, "_OUTSIDER_SECONDS", 1, raising=False)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def serve():  # Not in this process, whose forks could inherit a lock of the store's thread.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        theirs.send(store.port)
        time.sleep(120)

    (server := context.Process(target=serve, daemon=True)).start()
    assert ours.poll(30)
    shared = f"{LOCAL} MASTER_PORT={ours.recv()} TORCHELASTIC_USE_AGENT_STORE=True WORLD_SIZE=2"
    yield [f"{shared} TORCHELASTIC_RESTART_COUNT=0 RANK={rank}" for rank in (0, 1)]
    server.kill()
    server.join(30)


def rank():
    return int(os.environ["RANK"])


def alone():
    join(init_method=f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)


def alone_with_warnings_as_errors():
    warnings.filterwarnings("error", message=".*contradicts")
    alone()
    alone()


def in_a_sub_world():
    join(rank=rank() - 2, world_size=2)


def through_a_folder_that_is_made_late():
    if rank() == 0:
        time.sleep(0.3)
        os.mkdir("late")
    join(init_method=f"file://{os.getcwd()}/late/store", rank=rank(), world_size=2)


def through_a_file_three_times():
    for turn in range(3):
        join(init_method=f"file://{os.getcwd()}/{turn}", rank=rank(), world_size=2)


def through_a_store_of_the_scripts_own():
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank() == 0, LIMIT)
    for turn in range(2):
        time.sleep(1.2 * (turn == rank() == 1))  # Long enough for the roll call to begin.
        join(store=dist.PrefixStore(str(turn), store), rank=1 - rank(), world_size=2)


def without_a_timeout():
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", timedelta(0), 1, 0)
    assert dist.is_initialized()


def join_lazily(seconds=20, **keywords):
    """Joins on a backend that, like NCCL, connects only when it is first used."""
    from torch.testing._internal.distributed import fake_pg

    is_extended = dist.Backend._plugins["FAKE"].extended_api
    dist.Backend.register_backend("lazy", fake_pg._create_fake_pg, is_extended, ["cpu"])
    dist.init_process_group("lazy", timeout=seconds and timedelta(seconds=seconds), **keywords)


def though_rank_1_never_comes():
    join_lazily(store=dist.HashStore(), rank=0, world_size=2)
    assert dist.get_world_size() == 2


def alone_if_there_is_no_launcher():
    with pytest.raises(ValueError, match="RANK"):
        join()
    alone()


def on_another_port_if_one_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        method = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        kind = dist.DistNetworkError if torch.__version__ >= "2.8" else RuntimeError
        with pytest.raises(kind, match="EADDRINUSE"):
            join(init_method=method, rank=0, world_size=2)
    alone()


def again_after_a_timeout():
    with contextlib.suppress(dist.DistStoreError):
        join(store=dist.HashStore(), rank=0, world_size=2, timeout=timedelta(seconds=0.2))
    alone()


def each(*extras):
    return [f"{variables} {extra}" for variables, extra in zip(PAIR, extras, strict=True)]


STEP = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
NODES = "LOCAL_WORLD_SIZE=1 MASTER_ADDR="
# The ranks' variables, what they run, and what the last one is warned of.
ACCEPTED = {
    "one of srun's independent tasks": (["SLURM_PROCID=3 SLURM_NTASKS=4"], alone, "contradicts"),
    "one of torchrun's independent jobs": (PAIR[1:], alone_with_warnings_as_errors, "contradicts"),
    "a sub-world": ([f"{LOCAL} WORLD_SIZE=4 RANK={n}" for n in (2, 3)], in_a_sub_world, "contra"),
    "several steps": (each(f"{STEP} SLURM_STEP_ID=0", f"{STEP} SLURM_STEP_ID=1"), join, ""),
    "one task that starts both ranks": (each(STEP, STEP), join, ""),
    "port 0 for one rank": (["MASTER_ADDR=127.0.0.1 MASTER_PORT=0 RANK=0 WORLD_SIZE=1"], join, ""),
    "rank 0 names localhost": (each(f"{NODES}localhost", f"{NODES}127.1"), join, ""),
    "rank 0 names 0.0.0.0": (each(f"{NODES}0.0.0.0", f"{NODES}0x7f.1"), join, ""),
    "a tunnel to rank 0": (each(f"{NODES}localhost", f"{NODES}localhost"), join, "each node at"),
    "unused variables are malformed": (["RANK=x WORLD_SIZE=$N SLURM_PROCID=%t"], alone, ""),
    "Slurm's are malformed": (each(*["SLURM_PROCID=%t SLURM_NTASKS=2(x2)"] * 2), join, ""),
    "a folder made late": (PAIR, through_a_folder_that_is_made_late, "does not exist"),
    "files": (PAIR, through_a_file_three_times, ""),
    "a store": (PAIR, through_a_store_of_the_scripts_own, "contradicts"),
    "a timeout of 0": ([""], without_a_timeout, ""),
    "a lazy backend": ([""], though_rank_1_never_comes, ""),
    "a fallback on ValueError": ([""], alone_if_there_is_no_launcher, ""),
    "a retry on DistNetworkError": ([""], on_another_port_if_one_is_taken, ""),
    "a retry on DistStoreError": ([""], again_after_a_timeout, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_what_torch_accepts_is_accepted(launch, name):
    environments, body, warning = ACCEPTED[name]
    assert_all_say(launch(environments, body, checked=()), "")
    outcomes = launch(environments, body, checked=(0, 1))
    assert_all_say(outcomes, "")
    lines = [line for line in outcomes[-1].text.splitlines() if line.startswith("shm-tensor: ")]
    if warning:
        assert lines and len(set(lines)) == len(lines) and warning in lines[0]
    elif warning is not None:
        assert lines == []


@pytest.mark.parametrize("checked", [(0,), (1,)])
def test_only_some_ranks_may_run_the_check(launch, checked):
    def join_after_the_roll_call_has_begun():
        time.sleep(1.2 * (rank() not in checked))
        join()

    outcomes = launch(PAIR, join_after_the_roll_call_has_begun, checked)
    assert outcomes == [Outcome(0, "")] * 2


def test_a_rank_whose_call_has_returned_is_not_called_missing(launch):
    def body():
        join_lazily(20 if rank() else 3)

    first, second = launch(each("WORLD_SIZE=3", "WORLD_SIZE=3"), body, checked=(0, 1))
    assert_all_say([first], "gave up after 3 s: missing rank 2 in a world of 3", succeed=False)
    assert second == Outcome(0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("present", "reporter", "missing"), [((0, 2), 0, 1), ((1, 2), 2, 0), ((0, 1, 2), None, None)]
)
def test_ranks_are_missed_even_where_torch_does_not_wait(
    launch, under_torchrun, present, reporter, missing
):
    def body():
        join_lazily(4)
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(10)
            assert not thread.is_alive()

    environments = [f"{under_torchrun[0]} WORLD_SIZE=3 RANK={rank}" for rank in present]
    for number, outcome in zip(present, launch(environments, body, range(3)), strict=True):
        if number == reporter:
            assert_all_say([outcome], f"missing rank {missing} in a world of 3")
        else:
            assert outcome == Outcome(0, "")


@pytest.mark.parametrize(
    "call",
    [
        lambda: join(world_size=8, timeout=None),
        lambda: join(init_method="env://?world_size=8", timeout=None),
        lambda: join_lazily(None, world_size=8),
    ],
    ids=["gloo", "url", "lazy"],
)
def test_a_world_larger_than_torchruns_stops_early(launch, under_torchrun, call):
    def body():
        with pytest.raises(Timeout, match="world_size=8 contradicts WORLD_SIZE=2") as error:
            call()
        assert isinstance(error.value, dist.DistStoreError) and not dist.is_initialized()

    assert_all_say(launch(under_torchrun, body, checked=(0, 1)), "")


# The arguments of the first torchrun's ranks, the ranks that run the check, and after how many
# seconds ranks 2 and 3 come.
JOINED = {
    "ranks are passed": (lambda: {"rank": rank()}, range(4), (2, 2)),
    "a timeout is passed": (lambda: {"timeout": LIMIT}, range(4), (2, 2)),
    "one comes in time": (dict, range(4), (0, 4)),
    "one comes in time, with plain torch": (dict, (0, 1), (4, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("name", JOINED)
def test_a_second_torchrun_may_join_late(launch, under_torchrun, name, is_checked, monkeypatch):
    arguments, checked, delays = JOINED[name]
    monkeypatch.setattr(waiting, "_OUTSIDER_SECONDS", max(delays) - 0.5)

    def body():
        if "SECOND" in os.environ:
            time.sleep(delays[rank()])
            return join(world_size=4, rank=2 + rank(), timeout=None)
        return join(**{"world_size": 4, "timeout": None, **arguments()})

    environments = under_torchrun + [f"{variables} SECOND=1" for variables in under_torchrun]
    assert_all_say(launch(environments, body, checked if is_checked else ()), "")


def test_a_rank_that_signs_in_is_awaited_on_a_lazy_backend(launch, under_torchrun):
    def body():
        join_lazily(None, world_size=3)
        assert dist.get_world_size() == 3

    environments = [*under_torchrun, f"{under_torchrun[0]} RANK=2"]
    assert_all_say(launch(environments, body, checked=range(3)), "")


def test_a_late_rank_of_a_consistent_launch_is_awaited(launch, under_torchrun):
    def body():
        time.sleep(2 * rank())
        join(world_size=2, timeout=None)

    assert launch(under_torchrun, body, checked=(0, 1)) == [Outcome(0, "")] * 2
