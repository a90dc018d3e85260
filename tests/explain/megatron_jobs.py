"""Run by test_megatron_schedules.py: jobs on Megatron's schedules, each with its own records."""

import os
import sys
import threading
import time
from pathlib import Path

import small_gpt
import torch
from explain.made_up import command
from megatron.core import parallel_state

import shm_tensor
from support.ranks import die, eventually, run_ranks

INTERLEAVED = {"virtual_pipeline_model_parallel_size": 2, "batch_p2p_comm": False}


def make_model(rank, **settings):
    rank.init_process_group()
    chunks = settings.get("virtual_pipeline_model_parallel_size")
    parallel_state.initialize_model_parallel(1, rank.world, chunks)
    shm_tensor.megatron.enable(pool_bytes=1 << 20)
    config = small_gpt.make_config(num_layers=2 * rank.world, **settings)
    model = small_gpt.make_chunks(config, torch.device("cpu"))
    step(model)
    return model


def step(model, microbatches=8, **options):
    batches = torch.randint(small_gpt.VOCABULARY, (microbatches, 2, 9)).unbind()
    small_gpt.run_step(model, batches, **options)


def hang(rank, work):
    """Does `work`, which never ends. Rank 0 asks for records until they show a hang."""

    def watch():
        if rank.number == 0:
            time.sleep(1.5)
            eventually(lambda: command(os.environ["SHM_TENSOR_TRACE_DIR"], "--ask")[0] == 1, 30)
            rank.tell("end")
        rank.hear("end")
        die()

    rank.meet()
    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        time.sleep(60)


def one_stage_evaluates(rank):
    model = make_model(rank)
    try:
        step(model, forward_only=rank.number == 1)
    except shm_tensor.ShmTensorError:
        for channel in shm_tensor.channels():
            channel.close()
        shm_tensor.dump()
        return rank.meet()
    raise AssertionError("the step ended")


def one_chunk_is_stuck(rank):
    def read_from_a_dead_disk(*_):
        if next(calls) == 3:
            time.sleep(60)

    model, calls = make_model(rank, **INTERLEAVED), iter(range(100))
    if rank.number == 1:
        model[1].register_forward_pre_hook(read_from_a_dead_disk)
    hang(rank, lambda: step(model))


def one_stage_is_slow(rank):
    model = make_model(rank)
    if rank.number == 2:
        model[0].register_forward_pre_hook(lambda *_: time.sleep(0.1))
    for _ in range(2):
        step(model)
    rank.meet()
    for channel in shm_tensor.channels():
        channel.close()
    shm_tensor.dump()


if __name__ == "__main__":
    small_gpt.run_on_cpu()
    for job, world in ((one_stage_evaluates, 2), (one_chunk_is_stuck, 4), (one_stage_is_slow, 4)):
        os.environ["SHM_TENSOR_TRACE_DIR"] = str(Path(sys.argv[1], job.__name__))
        run_ranks(job, world, may_die=range(world))
