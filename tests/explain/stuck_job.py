"""Three stages under torchrun. The middle one gets stuck outside the pipeline."""

import time

import torch
import torch.distributed as dist

import shm_tensor


def load_batch(stage, microbatch):
    if (stage, microbatch) == (1, 2):
        time.sleep(60)


dist.init_process_group("gloo")
stage = dist.get_rank()
neighbours = [rank if 0 <= rank < 3 else None for rank in (stage - 1, stage + 1)]
with shm_tensor.pipeline.connect(*neighbours, pool_bytes=1 << 20) as pipeline:
    for microbatch in range(4):
        tensor = torch.ones(2)
        if stage > 0:
            tensor = pipeline.recv("forward", microbatch, timeout=1 if microbatch == 2 else None)
        load_batch(stage, microbatch)
        if stage < 2:
            pipeline.send("forward", microbatch, tensor)
    if stage == 0:
        pipeline.recv("backward", 0)
