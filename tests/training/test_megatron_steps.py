"""Stages that run different steps, or at different speeds."""

import time

import pytest
import torch

import shm_tensor
from support.megatron_hook import enable, schedule_of, start
from support.ranks import run_ranks
from support.tensors import DEVICES, MIB


def forward_passes(rank, numel=4, device="cpu", pause=0, **options):
    """Returns a schedule in which rank 0 sends each microbatch's number, and rank 1 checks it."""
    module = enable(timeout=20, **options)
    rank.init_process_group()

    def step(*, num_microbatches, forward_only):
        for number in range(num_microbatches):
            tensor = torch.empty(numel, device=device).fill_(-1 if rank.number else number)
            time.sleep(pause * rank.number)
            start(
                module, **{"tensor_recv_prev" if rank.number else "tensor_send_next": tensor}
            ).wait()
            assert tensor[-1].item() == number

    return schedule_of(step)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ((3, True), (2, True), "runs 3 microbatches in a forward-only step, and this rank 2"),
        ((2, False), (3, False), "runs 2 microbatches in a training step, and this rank 3"),
        ((2, True), (2, False), "forward-only step, and this rank 2 microbatches in a training"),
    ],
)
def test_a_stage_refuses_the_activations_of_another_kind_of_step(first, second, words):
    def body(rank):
        schedule = forward_passes(rank)
        for count in (1, 4):
            schedule(num_microbatches=count, forward_only=count == 1)
        if rank.number == 1:
            with pytest.raises(shm_tensor.ShmTensorError, match=f"stages disagree.*{words}"):
                schedule(num_microbatches=second[0], forward_only=second[1])
        schedule(num_microbatches=first[0], forward_only=first[1])  # Nothing was lost.
        rank.meet()

    run_ranks(body)


@pytest.mark.parametrize("device", DEVICES)
def test_a_forward_only_step_waits_for_room_in_the_pool(device):
    def body(rank):
        schedule = forward_passes(rank, MIB // 4, device, pause=0.02, pool_bytes=2.5 * MIB)
        for _ in range(4):  # Settles the route of CUDA tensors.
            schedule(num_microbatches=1, forward_only=False)
            rank.meet(f"settled {_}")
        schedule(num_microbatches=12, forward_only=True)
        rank.meet()
        history = shm_tensor.megatron.channels()[rank.peer].history()
        return {record["route"] for record in history[-12:]}

    assert run_ranks(body) == [{"block" if device == "cpu" else "ipc"}] * 2
