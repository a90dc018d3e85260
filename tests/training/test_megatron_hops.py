"""The pipeline's channels, called as Megatron calls them, through a process group's life."""

import sys
import threading
import time
import types
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

import shm_tensor
from support.megatron_hook import enable, start
from support.ranks import run_ranks

LARGE = 1 << 22  # Elements that, with no backlog, leave only as the peer receives them.
abort = getattr(dist.distributed_c10d, "_abort_process_group", None)
needs_abort = pytest.mark.skipif(abort is None, reason="this torch cannot abort a group")
each_end = pytest.mark.parametrize(
    "end", [destroy_process_group, pytest.param(abort, marks=needs_abort)], ids=["destroy", "abort"]
)
each_backend = pytest.mark.parametrize("backend", ["gloo", "shm_tensor"])


def pass_gradient(module, value=1.0, **extra):
    if dist.get_rank() == 1:
        start(module, tensor_send_prev=torch.full((4,), value), **extra).wait()
    else:
        start(module, tensor_recv_next=(gradient := torch.empty(4)), **extra).wait()
        assert gradient.tolist() == [value] * 4


def pools_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:")


@pytest.mark.slow
@each_end
@each_backend
@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_a_hop_closes_with_the_world_and_opens_again_with_the_next(end, backend, transport):
    def body(rank):
        module, store, before = enable(timeout=10, transport=transport), rank.store, pools_mapped()
        for life in range(2):
            rank.store = dist.PrefixStore(str(life), store)
            rank.init_process_group(backend)
            pass_gradient(module, float(life))
            assert transport != "shm" or pools_mapped() > before
            rank.meet("passed")
            if rank.number == 0:
                with pytest.raises(shm_tensor.PeerLost, match="gradient from the next stage"):
                    pass_gradient(module)
            end()
            assert not shm_tensor.channels() and pools_mapped() == before
            stats = shm_tensor.megatron.channels()[rank.peer].stats()
            assert stats["messages_sent"] == rank.number
            rank.meet("ended")

    run_ranks(body)


@each_end
@each_backend
def test_a_hop_closes_with_the_last_pipeline_group_that_used_it(end, backend):
    def body(rank):
        module = enable(timeout=10)
        rank.init_process_group(backend)
        before = pools_mapped()
        for life in range(2):
            first, last = dist.new_group(), dist.new_group()
            pass_gradient(module, group=first)
            pass_gradient(module, group=last)
            (hop,) = shm_tensor.channels()
            end(first)
            pass_gradient(module, float(life), group=last)
            assert shm_tensor.channels() == [hop]
            rank.meet(f"passed {life}")
            if rank.number == 0:
                with pytest.raises(shm_tensor.PeerLost, match="gradient from the next stage"):
                    pass_gradient(module, group=last)
            end(last)
            assert not shm_tensor.channels() and pools_mapped() == before

    run_ranks(body)


def test_the_hop_of_another_pipeline_group_stays_open():
    def body(rank):
        module = enable(timeout=10)
        rank.init_process_group()
        groups = {peer: dist.new_group([0, peer]) for peer in (1, 2)}

        def send_forward(peer):
            route = {"group": groups[peer], "prev_pipeline_rank": 0, "next_pipeline_rank": peer}
            if rank.number == 0:
                start(module, tensor_send_next=torch.tensor([peer]), **route).wait()
            elif rank.number == peer:
                assert start(module, tensor_recv_prev=torch.tensor([0]), **route).wait() == peer

        send_forward(1)
        send_forward(2)
        destroy_process_group(groups[1])
        send_forward(2)
        still_open = len(shm_tensor.channels())
        rank.meet()
        return still_open

    assert run_ranks(body, 3) == [1, 0, 1]


@pytest.mark.slow
@each_backend
def test_a_hop_waits_as_long_as_the_world_would(backend):
    def body(rank):
        module = enable()
        rank.init_process_group(backend, seconds=3)
        pass_gradient(module)
        with pytest.raises(shm_tensor.Timeout, match="after 3 s"):
            start(module, tensor_recv_next=torch.empty(4)).wait()
        rank.meet()

    run_ranks(body, seconds=30)


@pytest.mark.slow
@each_backend
@pytest.mark.parametrize("is_world", [False, True])
def test_a_hop_follows_its_groups_new_timeout_unless_one_was_set(backend, is_world):
    def body(rank):
        module = enable()
        rank.init_process_group(backend, seconds=600)
        group = None if is_world else dist.new_group()
        pass_gradient(module, group=group)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.25), group)
        with pytest.raises(shm_tensor.Timeout, match=r"after 0\.25 s"):
            start(module, tensor_recv_next=torch.empty(4), group=group).wait()
        rank.meet()
        enable(timeout=20)
        time.sleep(rank.number)
        start(
            module,
            **{["tensor_recv_prev", "tensor_send_next"][rank.number]: torch.ones(4)},
            group=group,
        ).wait()

    run_ranks(body, seconds=30)


def test_a_neighbour_that_never_comes_may_lack_the_launcher():
    def body(rank):
        rank.init_process_group()
        if rank.number == 0:
            with pytest.raises(shm_tensor.Timeout, match=r"started with `-m shm_tensor\.megatron`"):
                pass_gradient(enable(timeout=0.2))
        rank.meet()

    run_ranks(body)


def test_a_hop_outlives_a_subgroup_and_delivers_what_was_sent_before_the_end():
    def body(rank):
        module = enable(timeout=10, pool_bytes=1 << 16, backlog_bytes=0)
        rank.init_process_group()
        pass_gradient(module)
        destroy_process_group(dist.new_group())
        sent = torch.arange(float(LARGE))
        if rank.number == 0:
            work = start(module, tensor_send_next=sent)
            assert not work.is_completed()
            rank.tell("ending")
        else:
            rank.hear("ending")
            assert torch.equal(start(module, tensor_recv_prev=torch.empty(LARGE)).wait(), sent)
        destroy_process_group()

    run_ranks(body)


def destroy_while_failing():
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            destroy_process_group()


@pytest.mark.parametrize("end", [destroy_while_failing, pytest.param(abort, marks=needs_abort)])
def test_a_failing_rank_does_not_wait_for_a_send_that_nobody_takes(end):
    def body(rank):
        module = enable(timeout=600, pool_bytes=1 << 16, backlog_bytes=0)
        rank.init_process_group()
        pass_gradient(module)
        if rank.number == 0:
            assert not start(module, tensor_send_next=torch.ones(LARGE)).is_completed()
            end()
            assert not dist.is_initialized() and not shm_tensor.channels()
        rank.meet()

    run_ranks(body, seconds=20)


def test_a_send_that_is_lost_is_logged_and_torch_still_forgets_the_group(caplog):
    def body(rank):
        module = enable(timeout=1)
        rank.init_process_group()
        if rank.number == 0:
            start(module, tensor_send_next=torch.ones(4))
            shm_tensor._settings.log.addHandler(caplog.handler)
            destroy_process_group()
            assert "unsent" in caplog.text and not dist.distributed_c10d._world.pg_map
        rank.meet()

    run_ranks(body, seconds=20)


@needs_abort
def test_an_abort_from_another_thread_ends_this_ranks_own_wait():
    def body(rank):
        module = enable(timeout=10)
        rank.init_process_group()
        pass_gradient(module)
        if rank.number == 0:
            work = start(module, tensor_recv_next=torch.empty(4))
            threading.Timer(0.1, abort).start()
            with pytest.raises(shm_tensor.ShmTensorError, match="closed"):
                work.wait()
        rank.meet()

    run_ranks(body)


def test_a_timeout_says_what_was_awaited():
    def body(rank):
        module = enable()
        rank.init_process_group()
        pass_gradient(module)
        for name, what in [
            ("tensor_recv_prev", "receiving an activation from the previous stage"),
            ("tensor_recv_next", "receiving a gradient from the next stage"),
        ]:
            with pytest.raises(shm_tensor.Timeout, match=f"{what}: .*rank {rank.peer}"):
                start(module, **{name: torch.empty(4)}).wait(0.01)
        rank.meet()

    run_ranks(body)


def test_megatronapps_extra_argument_is_taken_and_its_virtual_ranks_are_refused():
    def body(rank):
        module = enable(", bypass_controller=False")
        rank.init_process_group()
        threads = types.SimpleNamespace(normal_communication=True)
        sys.modules["megatron.virtual_tensor_parallel_communication"] = threads
        pass_gradient(module, bypass_controller=True)
        threads.normal_communication = False
        with pytest.raises(shm_tensor.ShmTensorError, match="virtual ranks"):
            pass_gradient(module, bypass_controller=False)
        rank.meet()

    run_ranks(body)
