"""Saves and loads a tiny distributed checkpoint with the installed megatron-core.

Doctor runs it as a program, which prints its finding as JSON.
"""

import contextlib
import tempfile
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from ...errors import ShmTensorError
from ...megatron.checkpointing import patch_checkpointing, remedy_for
from .findings import Finding, failure, ok, warning


def try_checkpoint() -> None:
    """Saves and loads a checkpoint, and raises on failure. There must be no process group yet."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    def state(weight: torch.Tensor, extra: object) -> dict[str, Any]:
        return {
            "weight": ShardedTensor.from_rank_offsets("weight", weight),
            "extra": ShardedObject("extra", extra, (1,), (0,)),
        }

    weight, extra = torch.arange(1.0, 9.0), {"step": 7}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with tempfile.TemporaryDirectory(prefix="shm-tensor-") as folder, _without_need_of_a_gpu():
            dist_checkpointing.save(state(weight, extra), folder, ("torch_dist", 1))
            loaded = dist_checkpointing.load(state(torch.zeros_like(weight), None), folder)
    finally:
        dist.destroy_process_group()
    if not torch.equal(loaded["weight"], weight) or loaded["extra"] != extra:
        raise ValueError(f"a checkpoint came back changed, as {loaded}")


def _without_need_of_a_gpu() -> contextlib.AbstractContextManager[object]:
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    # Megatron calls these even for CPU tensors.
    return mock.patch.multiple(torch.cuda, synchronize=lambda: None, current_device=lambda: "cpu")


def _try_with_and_without_patches() -> Finding:
    try:
        try_checkpoint()
    except Exception as error:
        if not patch_checkpointing():
            raise
        try_checkpoint()
        return warning(
            "checkpoint",
            f"Megatron's save works only when patched; otherwise {error!r:.200}",
            "Call shm_tensor.megatron.patch_checkpointing(), or use its launcher",
        )
    return ok("checkpoint", "Megatron saves and loads")


def _examine() -> Finding:
    try:
        return _try_with_and_without_patches()
    except ShmTensorError as error:
        return failure("checkpoint", error.cause, error.remedy)
    except Exception as error:
        return failure("checkpoint", f"{error!r:.400}", remedy_for(error))


if __name__ == "__main__":
    _examine().print_json()
