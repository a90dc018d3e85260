"""Modules with Megatron's signatures, for the hook to patch."""

import sys
import types

import torch.distributed as dist

import shm_tensor

PIPELINE = "megatron.core.pipeline_parallel.p2p_communication"
TENSORS = ("tensor_send_prev", "tensor_recv_prev", "tensor_send_next", "tensor_recv_next")
KEYWORDS = f"*, {', '.join(TENSORS)}, group, prev_pipeline_rank, next_pipeline_rank"
SCHEDULES = "megatron.core.pipeline_parallel.schedules"


def enable(batched_extra="", **options):
    """Returns a module with Megatron's signatures, patched."""
    module = sys.modules[PIPELINE] = types.ModuleType(PIPELINE)
    source = f"""
def _p2p_ops({KEYWORDS}): ...
def _batched_p2p_ops({KEYWORDS}{batched_extra}): ...
def _communicate_shapes(tensor_send_next, tensor_send_prev, recv_prev, recv_next, config): ...
"""
    exec(source, vars(module))
    shm_tensor.megatron.enable(**options)
    return module


def start(module, **arguments):
    peer = 1 - dist.get_rank()
    ranks = {"group": None, "prev_pipeline_rank": peer, "next_pipeline_rank": peer}
    (work,) = module._batched_p2p_ops(**dict.fromkeys(TENSORS) | ranks | arguments)
    return work


def schedule_of(step):
    """Returns `step()` as a schedule that the hook watches. Call enable() first."""
    module = sys.modules[SCHEDULES] = types.ModuleType(SCHEDULES)
    module.forward_backward_pipelining_without_interleaving = step
    shm_tensor.megatron.enable()
    return module.forward_backward_pipelining_without_interleaving
