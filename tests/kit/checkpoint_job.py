"""A rank that saves or loads through Megatron: checkpoint_job.py FOLDER STEP...

A step is `patch`, a way to save (`sync`, `forked`, `spawned`), or `load-` and such a way.
"""

import inspect
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

# Megatron calls these even for CPU tensors. Spawned writers run these lines too, but not main().
torch.cuda.synchronize = lambda: None
torch.cuda.current_device = lambda: "cpu"


def contents(blank=False):
    rank = dist.get_rank()
    weight = torch.arange(12.0).reshape(3, 4) + 100 * rank
    return {
        "weight": torch.zeros_like(weight) if blank else weight,
        "extra": None if blank else {"owner": rank},
    }


def sharded(state):
    rank, size = dist.get_rank(), dist.get_world_size()
    return {
        "weight": ShardedTensor.from_rank_offsets("weight", state["weight"], (0, rank, size)),
        "extra": ShardedObject("extra", state["extra"], (size,), (rank,)),
    }


def save(folder, way):
    folder.mkdir(exist_ok=True)
    dist.barrier()
    state = {**sharded(contents()), "iteration": 7}
    if way == "sync":
        dist_checkpointing.save(state, str(folder), ("torch_dist", 1))
        return
    request = dist_checkpointing.save(
        state, str(folder), ("torch_dist", 1), async_sharded_save=True
    )
    calls = AsyncCallsQueue(persistent=True) if way == "spawned" else AsyncCallsQueue()
    try:
        calls.schedule_async_request(request)
        calls.maybe_finalize_async_calls(blocking=True)
    finally:
        if way == "spawned":
            calls.close()


def load(folder):
    loaded, expected = dist_checkpointing.load(sharded(contents(True)), str(folder)), contents()
    assert torch.equal(loaded["weight"], expected["weight"]), loaded
    assert (loaded["extra"], loaded["iteration"]) == (expected["extra"], 7), loaded


def patch():
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.dist_checkpointing.strategies import torch as planning

    from shm_tensor.megatron.checkpointing import patch_checkpointing

    def members():
        owners = (
            filesystem_async,
            filesystem_async.FileSystemWriterAsync,
            planning.MCoreSavePlanner,
        )
        return [inspect.getmembers(owner, inspect.isfunction) for owner in owners]

    before = members()
    changes = patch_checkpointing()
    after = members()
    assert (before == after) == (not changes)
    assert patch_checkpointing() == [] and members() == after
    print(f"{len(changes)} changes: {changes}")


def main(folder, *steps):
    dist.init_process_group("gloo")
    for step in steps:
        if step == "patch":
            patch()
        elif step.startswith("load-"):
            load(Path(folder, step.removeprefix("load-")))
        else:
            save(Path(folder, step), step)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
