"""A limit that `ulimit` sets is named as the cause."""

import resource
from pathlib import Path

import pytest
import torch

import shm_tensor
from support.ranks import eventually, run_ranks
from support.tensors import MIB


def test_a_pool_beyond_the_limit_on_files(on_ranks):
    def body(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, 16 * MIB))
        with pytest.raises(shm_tensor.ShmTensorError, match=r"ulimit -f.*SHM_TENSOR_POOL_BYTES"):
            rank.connect(pool_bytes=32 * MIB)
        rank.meet()
        rank.connect(pool_bytes=4 * MIB).close()

    on_ranks(body)


def test_no_memory_for_the_backlog_is_not_called_a_full_backlog():
    def body(rank):
        channel = rank.connect()
        if rank.number == 0:
            rank.hear("limited")
            with pytest.raises(shm_tensor.Timeout, match="rank 1 has run out of memory"):
                channel.isend(torch.ones(64 * MIB)).wait(1)
            return rank.meet()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 100 * MIB, -1))
        rank.tell("limited")
        assert eventually(channel.pending)
        with pytest.raises(shm_tensor.Timeout, match="this rank has run out of memory"):
            channel.recv(1, timeout=0.1)
        return rank.meet()

    run_ranks(body)
