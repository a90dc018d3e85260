"""A drop-in for MegatronApp's module of this name. New code should use shm_tensor.pipeline."""

from shm_tensor._connect.options import whole_number as _whole_number
from shm_tensor._legacy import slots as _slots
from shm_tensor._legacy import stage as _stage

# The dtype is not known yet. This holds four fp32 tensors or eight bf16; more go in pieces.
_POOL_BYTES_PER_ELEMENT = 16

_state = _stage.Stage(__name__)

init_forward_rdma = _state.init_forward_rdma
init_backward_rdma = _state.init_backward_rdma
put_forward_tensor = _state.put_forward_tensor
put_backward_tensor = _state.put_backward_tensor
get_forward_tensor = _state.get_forward_tensor
get_backward_tensor = _state.get_backward_tensor
join_threads = _state.shut_down


def init_shared_memory(
    numel: int,
    rank: int,
    total_num_microbatches: int,
    num_model_chunks: int,
    pipeline_parallel_size: int,
    node_ips: _stage.NodeIps,
    prev_rank: int,
    next_rank: int,
    is_pipeline_last_stage: bool,
    is_pipeline_first_stage: bool,
    workload: int,
    num_gpus: int,
) -> None:
    slots = _slots.Slots.checked(total_num_microbatches, num_model_chunks, pipeline_parallel_size)
    pool_bytes = _whole_number("numel", numel, 1) * _POOL_BYTES_PER_ELEMENT
    _state.configure(numel, rank, slots, node_ips, pool_bytes=pool_bytes)


def check_send_finish(forward_only: bool) -> bool:
    """Returns True once all of the iteration's sends have left, and then starts the next."""
    lanes = _state.lanes
    if any(lane.sent() < lane.sends_per_iteration for lane in lanes[: 1 if forward_only else 2]):
        _state.watch.note_wait("the end of the sends")
        return False
    for lane in lanes:
        lane.reopen_for_sending()
        lane.reopen_for_receiving()
    return True
