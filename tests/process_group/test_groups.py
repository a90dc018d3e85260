"""Making, querying and ending a group, beside gloo."""

import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d, monitored_barrier

import shm_tensor
from support.commands import python
from support.ranks import KILLED, die, eventually, run_ranks
from support.tensors import MIB


def swap(peer, value, group=None):
    mine, theirs = torch.tensor(value), torch.empty_like(torch.tensor(value))
    sending = dist.isend(mine, peer, group)
    dist.recv(theirs, peer, group)
    sending.wait()
    return theirs.tolist()


def test_monitored_barrier_passes_and_names_the_rank_that_is_missing(beside_gloo):
    def body(rank):
        monitored_barrier()
        if rank.number == 2:
            return None
        with pytest.raises(RuntimeError) as caught:
            monitored_barrier(timeout=timedelta(seconds=1))
        return rank.number == 1 or "Rank 2 failed to pass monitoredBarrier" in str(caught.value)

    assert beside_gloo(body, 3) == [True, True, None]


def test_torch_keeps_its_own_group_and_store(beside_gloo):
    def body(rank):
        group = dist.new_group([0, 1], group_desc="pair")
        store = distributed_c10d._get_process_group_store(group)
        if hasattr(group, "get_group_store"):
            store = group.get_group_store()
        store.set(f"from {rank.number}", "here")
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1), group=group)
        counted = group._get_sequence_number_for_group() - before
        return type(group) is dist.ProcessGroup, group.group_desc, store.get("from 0"), counted

    assert beside_gloo(body) == [(True, "pair", b"here", 1)] * 2


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "split_group"), reason="torch splits only NCCL")
def test_a_split_group_works_and_splits_again():
    def body(rank):
        rank.init_process_group("shm_tensor")  # Not beside gloo, which hangs in this at times.
        own = [rank.number % 2, rank.number % 2 + 2]
        half = dist.group.WORLD.split_group(own, group_name=f"half {own}")
        total, theirs = torch.tensor(rank.number), torch.tensor(-1)
        half.allreduce([total]).wait()
        sending = half.send([torch.tensor(rank.number)], 1 - half.rank(), 0)
        half.recv([theirs], 1 - half.rank(), 0).wait()
        sending.wait()
        alone = half.split_group([half.rank()], group_name=f"alone {rank.number}")
        rank.meet()
        return total.item(), theirs.item(), half.size(), alone.size()

    assert run_ranks(body, 4) == [(2, 2, 2, 1), (4, 3, 2, 1), (2, 0, 2, 1), (4, 1, 2, 1)]


def test_groups_over_the_same_ranks_do_not_mix_and_can_be_made_again(beside_gloo):
    def body(rank):
        answers = []
        for turn in range(10):
            groups = [dist.new_group(), dist.new_group()]
            if rank.number == 0:
                values = torch.tensor([turn, -turn])
                for work in [dist.isend(v, 1, g) for v, g in zip(values, groups, strict=True)]:
                    work.wait()
            for group in groups[::-1] if rank.number else []:
                dist.recv(out := torch.tensor(99), 0, group)
                answers.append(out.item())
            dist.barrier()
            for group in groups:
                dist.destroy_process_group(group)
            del groups, group
        assert shm_tensor.channels() == []
        return answers

    assert beside_gloo(body)[1] == [sign * turn for turn in range(10) for sign in (-1, 1)]


def test_a_new_timeout_applies_to_receives():
    def body(rank):
        rank.init_process_group("shm_tensor", 600)
        swap(rank.peer, 0)
        set_timeout = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
        set_timeout(timedelta(seconds=0.25))
        with pytest.raises(shm_tensor.Timeout, match=r"after 0\.25 s"):
            dist.recv(torch.ones(1), rank.peer)
        rank.meet()

    run_ranks(body)


def test_the_debug_wrapper_changes_nothing(beside_gloo):
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group, total = dist.new_group(), torch.ones(1)
        dist.all_reduce(total, group=group)
        monitored_barrier(group)
        return total.item(), swap(rank.peer, rank.number, group)

    assert beside_gloo(body) == [(2, 1), (2, 0)]


@pytest.mark.parametrize("source", [1, None])
@pytest.mark.parametrize("connected", [False, True])
def test_destroying_a_group_does_not_wait_for_a_receive(beside_gloo, source, connected):
    def body(rank):
        if connected:
            swap(rank.peer, 0)
        if rank.number == 1:
            return rank.hear("destroyed")
        work = dist.irecv(torch.ones(1), source)
        dist.destroy_process_group()
        assert work is not None and shm_tensor.channels() == []
        rank.tell("destroyed")
        return rank.tell("end/0")

    beside_gloo(body, timeout=600, seconds=30)


def test_a_send_arrives_though_its_group_is_destroyed_at_once(transport):
    def body(rank):
        rank.init_process_group("shm_tensor")
        large = torch.full((5 * MIB,), float(rank.number))
        dist.barrier()
        if rank.number == 1:
            dist.isend(large, 0)
            return dist.destroy_process_group()
        dist.recv(large, 1)
        return large.min().item()

    assert run_ranks(body) == [1, None]


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "abort"), reason="torch has no abort")
@pytest.mark.parametrize("source", [1, None])
@pytest.mark.parametrize("connected", [False, True])
def test_abort_ends_the_wait_of_another_thread(source, connected):
    def body(rank):
        rank.init_process_group("shm_tensor", 600)
        if connected:
            swap(rank.peer, 0)
        if rank.number == 1:
            return rank.hear("aborted")
        threading.Timer(0.3, dist.group.WORLD.abort).start()
        with pytest.raises(RuntimeError, match=r"closed|destroyed"):
            dist.recv(torch.ones(1), source)
        assert shm_tensor.channels() == []
        return rank.tell("aborted")

    run_ranks(body, seconds=30)


@pytest.mark.parametrize("connected", [False, True])
def test_a_killed_peer_ends_a_receive(beside_gloo, connected):
    def body(rank):
        if connected:
            swap(rank.peer, 0)
        rank.meet()
        if rank.number == 1:
            time.sleep(0.2)
            die()
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), 1)
        return "told"

    assert beside_gloo(body, timeout=600, seconds=30, may_die=[1]) == ["told", KILLED]


EXITING = """
import os, sys, torch, torch.distributed as dist, shm_tensor
rank = int(os.fork() != 0)
dist.init_process_group("shm_tensor", f"file://{sys.argv[1]}", rank=rank, world_size=2)
value = torch.tensor(rank + 1)
pending = [dist.irecv(torch.ones(1), tag=1), dist.irecv(torch.ones(1), 1 - rank, tag=2)]
dist.recv(value, 0) if rank else dist.send(value, 1)
if rank:
    print(value.item(), os.wait()[1])
"""


def test_a_program_may_end_with_its_group_open_and_receives_pending(tmp_path):
    result = python("-c", EXITING, tmp_path / "store", seconds=90)
    assert result.stdout.splitlines()[-1] == "1 0"
    assert "terminate" not in result.stderr and "Traceback" not in result.stderr


def test_memory_follows_the_traffic_and_goes_with_the_group(transport, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_POOL_BYTES", "48MiB")

    def body(rank):
        rank.init_process_group("shm_tensor")
        for step in range(1000):
            assert swap(rank.peer, step) == step
        scalars = reserved_mib()
        rank.meet("measured")
        large = torch.ones(8 * MIB)
        for _ in range(20):
            dist.recv(large, 0) if rank.number else dist.send(large, 1)
            dist.barrier()
        grown = reserved_mib()
        dist.barrier()
        dist.destroy_process_group()
        assert eventually(lambda: "memfd:shm_tensor" not in Path("/proc/self/maps").read_text())
        return scalars, grown

    scalars, grown = zip(*run_ranks(body), strict=True)
    print(f"MiB on each rank: {scalars} for scalars, and {grown} for tensors of 32 MiB")
    assert 0 < sum(scalars) <= 16 and 32 <= max(grown) <= 48 + 16


def reserved_mib():
    """The pages of this process's growing pools, touched or not."""
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    pools = [path for path in files if "memfd:shm_tensor" in os.readlink(path)]
    return sum(path.stat().st_blocks for path in pools) * 512 / MIB
