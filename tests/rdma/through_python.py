"""Runs inside the guest, where importing torch is slow: so it imports once, and forks."""

import os
import resource
import warnings

import torch

from support.ranks import run_ranks


def exchange(rank):
    tensor = torch.arange(3 << 20, dtype=torch.int32).reshape(3, -1).t()
    with rank.connect(transport="rdma", pool_bytes=4 << 20, verify=True, timeout=120) as channel:
        assert channel.transport == "rdma"
        pooled = channel.empty((1000,), torch.bfloat16).fill_(rank.number)
        works = [channel.isend(tensor + rank.number, 1), channel.isend(pooled, 2)]
        assert torch.equal(channel.recv(2), torch.full((1000,), rank.peer, dtype=torch.bfloat16))
        assert torch.equal(channel.recv(1), tensor + rank.peer)
        for work in works:
            work.wait()


def chosen_without_shared_memory(rank):
    # Shared memory is refused between users, which makes these two as good as two hosts.
    if rank.number == 1:
        os.setuid(65534)
    with rank.connect(pool_bytes=1 << 16, timeout=120) as channel:
        work = channel.isend(torch.tensor(rank.number))
        assert channel.recv() == rank.peer
        work.wait()
        return str(channel.transport), channel.transport.reasons


def falls_back_twice(rank):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = [chosen_without_shared_memory(rank) for _ in range(2)]
    assert [transport for transport, _ in results] == ["distributed"] * 2, results
    return [str(warning.message) for warning in seen if "RDMA" in str(warning.message)]


def limit_memlock(size):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))


run_ranks(exchange, seconds=300)

limit_memlock(64 << 20)
first, second = run_ranks(chosen_without_shared_memory, seconds=300)
assert first == second, (first, second)
assert first[0] == "rdma" and "another user" in first[1]["shm"], first

limit_memlock(1 << 20)
for (warning,) in run_ranks(falls_back_twice, seconds=300):
    assert "ulimit -l unlimited" in warning, warning

os.environ["NCCL_IB_HCA"] = "absent"
for (warning,) in run_ranks(falls_back_twice, seconds=300):
    assert "rxe0:1 is left out by NCCL_IB_HCA=absent" in warning, warning

os.environ["NCCL_IB_DISABLE"] = "1"
assert run_ranks(falls_back_twice, seconds=300) == [[], []]
try:
    run_ranks(exchange, seconds=300)
except AssertionError as error:
    assert "NCCL_IB_DISABLE=1" in str(error), error
else:
    raise AssertionError("a named transport fell back")
print("rdma: 6 passed, 0 failed")
