"""MegatronApp's polling, beside a neighbour that stalls or counts differently."""

import time

import pytest
import shm_tensor_new_rdma_pre_alloc as pre_alloc
import torch

import shm_tensor
from support.megatron_app import Caller, both
from support.ranks import run_ranks


@pytest.mark.slow
@both
def test_polling_ends_at_the_timeout_but_not_while_tensors_come(module, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_TIMEOUT", "2")

    def body(rank):
        caller = Caller(module, rank, microbatches=4)
        caller.begin()
        for k in range(3):
            if caller.first:
                time.sleep(0.8)
                module.put_forward_tensor(k, torch.ones(8))
            else:
                caller.wait_for(k)
        if caller.last:
            with pytest.raises(
                shm_tensor.Timeout,
                match=r"after 2 s.*Rank 0 has yet to send slot k=3.*SHM_TENSOR_TIMEOUT",
            ):
                caller.wait_for(3)
        rank.meet()

    run_ranks(body, seconds=20)


def test_polling_for_sends_that_never_leave_ends_too(monkeypatch):
    for name, value in (("TIMEOUT", "2"), ("POOL_BYTES", "4k"), ("BACKLOG_BYTES", "0")):
        monkeypatch.setenv(f"SHM_TENSOR_{name}", value)

    def body(rank):
        caller = Caller(pre_alloc, rank, numel=4 << 20, microbatches=1)
        if caller.first:
            pre_alloc.put_forward_tensor(0, torch.ones(4 << 20))
            with pytest.raises(shm_tensor.Timeout, match="end of the sends"):
                caller.end()
        rank.meet()

    run_ranks(body, seconds=20)


@both
def test_stages_with_different_numbers_of_microbatches_are_told(module):
    def body(rank):
        caller = Caller(module, rank, microbatches=3 - rank.number)
        caller.begin()
        if caller.first:
            module.put_forward_tensor(0, torch.ones(8))
        else:
            with pytest.raises(
                shm_tensor.ShmTensorError, match=r"runs 3 microbatches.*this rank 2"
            ):
                caller.wait_for(0)
        rank.meet()

    run_ranks(body)
