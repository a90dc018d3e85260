"""MegatronApp's two modules, called as MegatronApp calls them."""

import functools
import inspect
import random
import threading
from unittest import mock

import pytest
import shm_tensor_new_rdma as plain
import shm_tensor_new_rdma_pre_alloc as pre_alloc
import torch

import shm_tensor
from support.gpu import Gate, full, needs_gpu
from support.megatron_app import Caller, both, run_iteration, train_step
from support.ranks import KILLED, die, run_ranks
from support.tensors import DEVICES, assert_identical, noise

SHARED = "numel rank total_num_microbatches num_model_chunks pipeline_parallel_size node_ips"
COMMON = {
    "init_forward_rdma": "numel rank next_rank prev_rank pipeline_rank",
    "init_backward_rdma": "numel rank next_rank prev_rank pipeline_rank",
    "put_forward_tensor": "k tensor",
    "put_backward_tensor": "k tensor",
    "get_forward_tensor": "k",
    "get_backward_tensor": "k",
    "join_threads": "",
}
SIGNATURES = {
    plain: COMMON
    | {
        "init_shared_memory": f"{SHARED} num_gpus",
        "clean_rdma": "",
        "thread_pool": "num_model_chunks pipeline_parallel_size total_num_microbatches "
        "is_last_stage is_first_stage forward_next_rank backward_next_rank cur_rank "
        "total_num_microbatches_to_send_forward total_num_microbatches_to_recv_forward "
        "total_num_microbatches_to_send_backward total_num_microbatches_to_recv_backward "
        "tensor_shape forward_only",
    },
    pre_alloc: COMMON
    | {
        "init_shared_memory": f"{SHARED} prev_rank next_rank is_pipeline_last_stage "
        "is_pipeline_first_stage workload num_gpus",
        "check_send_finish": "forward_only",
    },
}


def send_across(module, make, numel, **options):
    """Stage 0 puts each of make()'s tensors, and stage 1 must get it."""

    def body(rank):
        tensors = make()
        caller = Caller(module, rank, numel, len(tensors), **options)
        caller.begin(tensor_shape=tensors[0].numel())
        for k, tensor in enumerate(tensors):
            if caller.first:
                module.put_forward_tensor(k=k, tensor=tensor)
                tensor.data = torch.empty(1, dtype=tensor.dtype, device=tensor.device)
        for k, tensor in enumerate(tensors):
            if caller.last:
                got = caller.wait_for(k)
                assert got.is_leaf and got._base is None
                assert got.requires_grad == (got.is_floating_point() or got.is_complex())
                assert_identical(got, tensor.reshape(-1))
        caller.end()
        caller.shut_down()

    run_ranks(body)


@both
def test_the_functions_and_their_arguments_are_exactly_the_originals(module):
    public = {n: f for n, f in vars(module).items() if callable(f) and not n.startswith("_")}
    found = {name: " ".join(inspect.signature(f).parameters) for name, f in public.items()}
    assert found == SIGNATURES[module]


@pytest.mark.slow
@both
@pytest.mark.parametrize(("stages", "chunks"), [(2, 1), (2, 3), (4, 1), (4, 2)])
def test_slots_follow_the_rules_through_training_and_evaluation(module, stages, chunks):
    def body(rank):
        caller = Caller(module, rank, 4, 2 * stages, chunks, ["127.0.0.1"] * stages)
        for iteration, forward_only in enumerate([False, True, True, False]):
            run_iteration(caller, iteration, forward_only)
        caller.shut_down()

    run_ranks(body, stages)


@pytest.mark.slow
@both
@pytest.mark.parametrize("stages", [2, 4])
def test_a_polling_schedule_gives_an_unsplit_models_gradients_in_every_step(module, stages):
    def body(rank):
        caller = Caller(module, rank, numel=8, microbatches=2 * stages, chunks=2)
        pauses, wrong_steps = random.Random(rank.number), []
        for step in range(100):
            torch.manual_seed(step)
            inputs, labels = torch.randn(2, caller.microbatches, 8, dtype=torch.float64)
            whole = (torch.randn(2 * stages, 8, 8, dtype=torch.float64) / 3).requires_grad_()
            outputs = functools.reduce(lambda x, weight: torch.tanh(x @ weight), whole, inputs)
            (outputs * labels).sum().backward()
            own = whole.detach()[rank.number :: stages].requires_grad_()
            train_step(caller, own, inputs, labels, pauses)
            if not torch.allclose(own.grad, whole.grad[rank.number :: stages]):
                wrong_steps.append(step)
        caller.shut_down()
        return wrong_steps

    assert run_ranks(body, stages) == [[]] * stages


def wait_for_arrival():
    """Returns once all that the other rank has put is here, without getting any of it."""
    (channel,) = shm_tensor.channels()
    channel.send(torch.ones(1), tag=1000)
    channel.recv(tag=1000)


@both
def test_a_forward_slot_waits_for_the_earlier_slots_of_its_chunk_only(module):
    def body(rank):
        caller, answers = Caller(module, rank, microbatches=4, chunks=2), []
        for iteration in range(2):
            caller.begin()
            for k in range(8) if caller.first else (0, 1, 4, 5):
                module.put_forward_tensor(k, torch.ones(8))
            wait_for_arrival()
            # Each sweep goes from the last slot, and takes the first that answers.
            for _ in range(4 if caller.first else 8):
                sweep = (k for k in range(7, -1, -1) if module.get_forward_tensor(k) is not None)
                answers.append(next(sweep))
            caller.end()
            rank.meet(iteration)
        return answers

    assert run_ranks(body) == [[2, 3, 6, 7] * 2, [2, 3, 6, 7, 0, 1, 4, 5] * 2]


@both
def test_backward_slots_can_be_got_in_any_order(module):
    def body(rank):
        caller = Caller(module, rank, microbatches=3)
        for k in (2, 0, 1):
            if caller.last:
                module.put_backward_tensor(k, torch.tensor([k]))
            else:
                assert caller.wait_for(k, "backward").item() == k
            rank.meet(k)

    run_ranks(body)


@both
def test_numel_is_a_capacity(module):
    send_across(module, lambda: [torch.arange(float(n)) for n in (4, 8, 1, 0)], 8)


def test_thread_pool_refuses_a_shape_beyond_numel():
    def body(rank):
        caller = Caller(plain, rank, numel=8)
        with pytest.raises(ValueError, match="tensor_shape has 9 elements, but numel is 8"):
            caller.begin(tensor_shape=9)
        rank.meet()

    run_ranks(body)


@both
@pytest.mark.parametrize("device", DEVICES)
class TestDefectsOfTheOriginals:
    def test_tensors_between_ranks_of_one_host_are_not_corrupted(self, module, device):
        send_across(module, lambda: [noise(999, dtype=torch.float16, device=device)], 999)

    def test_bf16_and_other_dtypes_come_back_right(self, module, device):
        dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool)
        send_across(module, lambda: [noise(99, dtype=d, device=device) for d in dtypes], 99)

    def test_2048_by_768_elements_do_not_abort(self, module, device):
        send_across(
            module, lambda: [noise(2048, 768, dtype=torch.float32, device=device)], 2048 * 768
        )

    def test_queued_microbatches_are_not_spliced(self, module, device):
        def make():
            return [noise(300_000, seed=k, dtype=torch.float64, device=device) for k in range(12)]

        send_across(module, make, 300_000)

    def test_non_contiguous_tensors_do_not_abort(self, module, device):
        send_across(module, lambda: [noise(8, 6, dtype=torch.float16, device=device).t()[::2]], 24)


@both
def test_a_larger_tensor_or_a_wrong_k_raises_instead_of_overrunning_or_hanging(module):
    def body(rank):
        caller = Caller(module, rank, numel=8, microbatches=2)
        put = module.put_forward_tensor if caller.first else module.put_backward_tensor
        wrapping = module.put_backward_tensor if caller.first else module.put_forward_tensor
        put(0, torch.ones(8))
        for reason, call in [
            ("9 elements, but numel is 8", lambda: put(1, torch.ones(9))),
            ("k must be from 0 to 1, not 2", lambda: put(2, torch.ones(8))),
            ("k must be from 0 to 1, not -1", lambda: module.get_forward_tensor(-1)),
            ("k must be from 0 to 1, not 2", lambda: module.get_backward_tensor(2)),
            ("put already", lambda: put(0, torch.ones(8))),
            ("final chunk", lambda: wrapping(0, torch.ones(8))),
        ]:
            with pytest.raises(ValueError, match=reason):
                call()
        rank.meet()

    run_ranks(body)


@both
def test_calls_before_init_and_impossible_settings_raise(module):
    def body(rank):
        for call in (
            lambda: module.get_forward_tensor(0),
            lambda: module.init_forward_rdma(8, 0, 1, 1, 0),
        ):
            with pytest.raises(shm_tensor.ShmTensorError, match="Call init_shared_memory"):
                call()
        rank.init_process_group()
        rank.number, rank.world = 1, 2
        for reason, options in [
            ("one address for each global rank", {"node_ips": ["127.0.0.1"]}),
            ("not an IP address", {"node_ips": "127.0.0.1, node2"}),
            ("multiple of", {"microbatches": 3, "chunks": 2}),
        ]:
            with pytest.raises(ValueError, match=reason):
                Caller(module, rank, **options)

    run_ranks(body, 1)


def test_join_threads_has_a_deadline_and_keeps_what_was_not_yet_got(monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_TIMEOUT", "77s")

    def body(rank):
        caller = Caller(plain, rank)
        # Only the join that must fail gets a short timeout, so a rank may be late for the rest.
        assert plain._state.timeout == 77
        caller.begin()
        if caller.first:
            plain.put_forward_tensor(0, torch.ones(8))
        with (
            mock.patch.object(type(plain._state), "timeout", 0.5),
            pytest.raises(shm_tensor.Timeout, match=r"join_threads timed out after 0\.5 s"),
        ):
            caller.end()
        rank.meet()
        if caller.first:
            plain.put_forward_tensor(1, torch.zeros(8))
        caller.end()
        assert plain.get_forward_tensor(1) is None  # Slot 0 goes first.
        return caller.first or [plain.get_forward_tensor(k).sum().item() for k in range(2)]

    assert run_ranks(body, seconds=20) == [True, [8, 0]]


def test_check_send_finish_is_true_once_and_the_pool_follows_numel():
    def body(rank):
        caller = Caller(pre_alloc, rank, numel=1024)
        (channel,) = shm_tensor.channels()
        with pytest.raises(ValueError, match="pool of 16384 bytes"):
            channel.empty(1 << 20)
        answers = []
        for k in range(2 * caller.first):
            answers.append(pre_alloc.check_send_finish(True))
            pre_alloc.put_forward_tensor(k, torch.ones(1024))
        answers += [pre_alloc.check_send_finish(True) for _ in range(2)]
        rank.meet()
        return answers

    assert run_ranks(body)[0] == [False, False, True, False]


@both
def test_cpu_tensors_are_accepted_and_join_threads_does_not_hang(module):
    send_across(module, lambda: [torch.arange(6.0)], 6)


@both
@needs_gpu
def test_the_copy_of_a_cuda_tensor_is_ordered_after_the_producing_stream(module):
    def make():
        torch.cuda.set_stream(torch.cuda.Stream())
        tensor, gate = full(0), Gate()
        gate.hold_current_stream()
        threading.Timer(0.5, gate.open).start()
        return [tensor.fill_(1)]

    send_across(module, make, 1000)


@both
def test_records_and_errors_name_the_slots_stage_chunk_and_microbatch(module):
    def body(rank):
        caller = Caller(module, rank, microbatches=4, chunks=2)
        caller.begin(forward_only=False)
        if caller.first:
            module.put_forward_tensor(7, torch.ones(1))
            module.put_backward_tensor(4, torch.ones(1))
            rank.hear("got")
            records = shm_tensor.channels()[0].history()
            rank.tell("labels", [(r["stage"], r["label"]) for r in records])
            die()
        caller.wait_for(6, "backward")  # Across the wrap it has entered the chunk before.
        (record,) = shm_tensor.channels()[0].history()
        assert (record["stage"], record["label"]) == (1, "backward microbatch 2 of chunk 0")
        rank.tell("got")
        with pytest.raises(shm_tensor.PeerLost, match="stage 1, forward microbatch 0 of chunk 1"):
            caller.wait_for(2)
        return rank.hear("labels")

    sent = [(0, "forward microbatch 3 of chunk 1"), (0, "backward microbatch 2 of chunk 1")]
    assert run_ranks(body, may_die=[0]) == [KILLED, str(sent)]
