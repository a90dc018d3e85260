"""What torch.profiler shows."""

import contextlib

import shm_tensor_new_rdma as legacy
import torch
import torch.distributed as dist

import shm_tensor
from shm_tensor.megatron import p2p
from support.megatron_app import Caller
from support.ranks import both_ends, eventually, run_ranks


@contextlib.contextmanager
def our_ranges():
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names += [e.name.removeprefix("shm_tensor::") for e in events if "shm_tensor::" in e.name]


def test_every_call_of_a_channel_has_its_peer_tag_and_bytes():
    def body(_):
        sender, receiver = both_ends()
        small, large = torch.ones(4), torch.ones(100_000)
        with our_ranges() as names:
            sender.send(small, 1)
            receiver.recv(1, out=small.clone())
            work = receiver.irecv(2, out=large.clone())
            sender.isend(large, 2).wait()
            work.wait()
            sender.send(small, 3)
            receiver.recv(3)
            assert receiver.try_recv(4) is None
            sender.send(small, 4)
            receiver.try_recv(4)
        return names

    assert run_ranks(body, 1)[0] == [
        "send peer=1 tag=1 bytes=16",
        "recv peer=0 tag=1 bytes=16",
        "irecv peer=0 tag=2 bytes=400000",
        "isend peer=1 tag=2 bytes=400000",
        "wait_send peer=1 tag=2 bytes=400000",
        "wait_recv peer=0 tag=2 bytes=400000",
        "send peer=1 tag=3 bytes=16",
        "recv peer=0 tag=3",
        "received peer=0 tag=3 bytes=16",
        "send peer=1 tag=4 bytes=16",
        "try_recv peer=0 tag=4 bytes=16",
    ]


def test_the_backend_shows_also_the_transfer_that_opens_its_channel_and_any_source():
    def body(rank):
        rank.init_process_group("shm_tensor")
        with our_ranges() as names:
            if rank.number == 0:
                work = dist.isend(torch.ones(2), 1, tag=5)
                rank.tell("posted")
                work.wait()
                dist.send(torch.ones(3), 1, tag=6)
            else:
                rank.hear("posted")
                dist.recv(torch.ones(2), 0, tag=5)
                dist.recv(torch.ones(3), tag=6)
        return set(names)

    sender, receiver = run_ranks(body)
    assert sender == {
        f"{action} peer=1 {rest}"
        for action in ("isend", "wait_send")
        for rest in ("tag=5 bytes=8", "tag=6 bytes=12")
    }
    assert {
        "irecv peer=0 tag=5 bytes=8",
        "wait_recv peer=0 tag=5 bytes=8",
        "wait_recv peer=any tag=6 bytes=12",
    } <= receiver


def test_the_pipeline_the_megatron_hook_and_the_legacy_modules_show_their_labels():
    def body(rank):
        caller, tensor, first = Caller(legacy, rank), torch.ones(8), rank.number == 0
        caller.begin()
        with shm_tensor.pipeline.connect(*((None, 1) if first else (0, None))) as pipeline:
            with our_ranges() as names:
                if first:
                    pipeline.send("forward", 7, tensor)
                    legacy.put_forward_tensor(0, tensor)
                else:
                    pipeline.recv("forward", 7, out=tensor)
                    assert eventually(lambda: legacy.get_forward_tensor(0) is not None)
                (work,) = p2p._batched_p2p_ops(
                    tensor_send_prev=None if first else tensor,
                    tensor_recv_next=tensor if first else None,
                    tensor_recv_prev=None,
                    tensor_send_next=None,
                    group=dist.group.WORLD,
                    prev_pipeline_rank=rank.peer,
                    next_pipeline_rank=rank.peer,
                )
                work.wait()
            rank.meet()
        return set(names)

    first, last = run_ranks(body)
    assert {
        "send peer=1 tag=14 bytes=32 (forward microbatch 7)",
        "isend peer=1 tag=0 bytes=32 (forward microbatch 0)",
        "irecv peer=1 tag=1 bytes=32 (a backward tensor)",
        "wait_recv peer=1 tag=1 bytes=32 (a backward tensor)",
    } <= first
    assert {
        "recv peer=0 tag=14 bytes=32 (forward microbatch 7)",
        "try_recv peer=0 tag=0 bytes=32 (forward microbatch 0)",
        "isend peer=0 tag=1 bytes=32 (a backward tensor)",
        "wait_send peer=0 tag=1 bytes=32 (a backward tensor)",
    } <= last
