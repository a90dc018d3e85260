"""A drop-in for MegatronApp's module of this name. New code should use shm_tensor.pipeline."""

import time

from shm_tensor._connect.options import whole_number as _whole_number
from shm_tensor._legacy import lane as _lane
from shm_tensor._legacy import slots as _slots
from shm_tensor._legacy import stage as _stage
from shm_tensor._native.dumps import dump_for as _dump_for
from shm_tensor.errors import Timeout as _Timeout

_state = _stage.Stage(__name__)
# The running iteration's (sends, receives), forward and backward.
_counts: list[tuple[int, int]] = []

init_forward_rdma = _state.init_forward_rdma
init_backward_rdma = _state.init_backward_rdma
put_forward_tensor = _state.put_forward_tensor
put_backward_tensor = _state.put_backward_tensor
get_forward_tensor = _state.get_forward_tensor
get_backward_tensor = _state.get_backward_tensor
clean_rdma = _state.shut_down


def init_shared_memory(
    numel: int,
    rank: int,
    total_num_microbatches: int,
    num_model_chunks: int,
    pipeline_parallel_size: int,
    node_ips: _stage.NodeIps,
    num_gpus: int,
) -> None:
    slots = _slots.Slots.checked(total_num_microbatches, num_model_chunks, pipeline_parallel_size)
    _state.configure(numel, rank, slots, node_ips)
    _counts.clear()


def thread_pool(
    num_model_chunks: int,
    pipeline_parallel_size: int,
    total_num_microbatches: int,
    is_last_stage: bool,
    is_first_stage: bool,
    forward_next_rank: int,
    backward_next_rank: int,
    cur_rank: int,
    total_num_microbatches_to_send_forward: int,
    total_num_microbatches_to_recv_forward: int,
    total_num_microbatches_to_send_backward: int,
    total_num_microbatches_to_recv_backward: int,
    tensor_shape: int,
    forward_only: bool,
) -> None:
    """Starts an iteration."""
    lanes = _state.lanes
    _lane.check_capacity("tensor_shape", _whole_number("tensor_shape", tensor_shape), _state.numel)
    forward = (total_num_microbatches_to_send_forward, total_num_microbatches_to_recv_forward)
    backward = (total_num_microbatches_to_send_backward, total_num_microbatches_to_recv_backward)
    counts = [forward, (0, 0) if forward_only else backward]
    for lane, (sends, receives) in zip(lanes, counts, strict=True):
        _whole_number("the number of microbatches to send", sends, 0, lane.sends_per_iteration)
        _whole_number(
            "the number of microbatches to receive", receives, 0, lane.receives_per_iteration
        )
    for lane in lanes:
        lane.reopen_for_receiving()
    _counts[:] = counts


def _first_missing(lanes: tuple[_lane.Lane, _lane.Lane]) -> str:
    short = (lane for lane, (_, count) in zip(lanes, _counts, strict=True) if lane.received < count)
    return next((f". The first that has not come is {lane.first_awaited()}" for lane in short), "")


def join_threads() -> None:
    """Ends the iteration, once its counts have been sent and received."""
    lanes, began = _state.lanes, time.monotonic()
    while _counts:
        for lane, (_, receives) in zip(lanes, _counts, strict=True):
            lane.collect(receives)
        done = [(lane.sent(), lane.received) for lane in lanes]
        if all(d[0] >= c[0] and d[1] >= c[1] for d, c in zip(done, _counts, strict=True)):
            break
        waited = time.monotonic() - began
        if waited > _state.timeout:
            error = _Timeout(
                f"join_threads timed out after {_state.timeout:g} s: forward and backward, (sent, "
                f"received) is {done}, and thread_pool was told {_counts}{_first_missing(lanes)}",
                "Check those counts, or raise SHM_TENSOR_TIMEOUT",
            )
            _dump_for(error)
            raise error
        time.sleep(min(waited / 10, 0.01))
    _counts.clear()
    for lane in lanes:
        lane.reopen_for_sending()
