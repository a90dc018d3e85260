"""A send that did not leave raises, or else the process does not end with status 0."""

import os
import signal
import time

import pytest
import torch

import shm_tensor
from support.commands import python
from support.ranks import both_ends, eventually, run_ranks
from support.tensors import MIB


def test_a_send_between_hosts_that_is_stuck_on_its_way_raises_and_is_never_doubled():
    def body(rank):
        channel = rank.connect()
        if rank.number == 1:
            channel.send(torch.tensor(os.getpid()))
            rank.hear("continued")
            with pytest.raises(shm_tensor.PeerLost):
                channel.recv()
                channel.recv()
            return None
        os.kill(pid := channel.recv().item(), signal.SIGSTOP)
        time.sleep(0.1)
        tensor = torch.ones(MIB // 2)
        with pytest.raises(shm_tensor.Timeout, match="may still arrive"):
            channel.send(tensor)
        with pytest.raises(shm_tensor.ShmTensorError, match="closed when a send timed out"):
            channel.send(tensor)
        os.kill(pid, signal.SIGCONT)
        channel.close()
        return rank.tell("continued")

    run_ranks(body, transport="distributed", timeout=3)


@pytest.mark.parametrize("told_by", ["close", "wait", "is_completed", "recv"])
def test_a_failed_send_is_raised_once(told_by):
    def body(_):
        sender, receiver = both_ends()
        receiver.close()
        work = sender.isend(torch.ones(1))
        with pytest.raises(shm_tensor.PeerLost):
            (getattr(work, told_by, None) or getattr(sender, told_by))()
        sender.close()

    run_ranks(body, 1)


def test_a_failed_receive_into_out_is_never_just_completed():
    def body(_):
        sender, receiver = both_ends()
        into_out, plain = receiver.irecv(out=torch.ones(1)), receiver.irecv()
        sender.close()
        assert eventually(plain.is_completed)  # Only wait() would give its tensor.
        for call in (into_out.is_completed, into_out.wait, plain.wait):
            with pytest.raises(shm_tensor.PeerLost):
                call()

    run_ranks(body, 1)


PROGRAM = """
import multiprocessing, os, signal, sys, time, torch, torch.distributed as dist, shm_tensor
os.environ.update(SHM_TENSOR_TIMEOUT="5", SHM_TENSOR_POOL_BYTES="4k", SHM_TENSOR_BACKLOG_BYTES="0")
os.environ.update(GLOO_SOCKET_IFNAME="lo")

def send(way, size, path):
    reader, _ = os.pipe()
    rank = int(os.fork() == 0)
    dist.init_process_group("shm_tensor", store=dist.FileStore(path, -1), rank=rank, world_size=2)
    channel = shm_tensor.connect(1 - rank, timeout=5)
    if way == "group":
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    if rank:
        os.close(_)
        os.read(reader, 1)
        os._exit(0)
    tensor = torch.ones(size)
    if way == "group":
        dist.isend(tensor, 1)
        return dist.destroy_process_group()
    channel.isend(tensor)
    if way == "exit":
        globals()["kept"] = channel
    elif way.startswith("with"):
        try:
            with channel:
                sys.exit(0) if way == "with exit" else {}[0]
        except KeyError:
            pass

def run(way, size):
    arguments = (way.removeprefix("child "), size, f"{sys.argv[1]}/{way}{size}")
    if way.startswith("child"):
        (child := multiprocessing.get_context("fork").Process(target=send, args=arguments)).start()
        child.join()
        os._exit(child.exitcode)
    send(*arguments)
    sys.exit(0)

children = {}
for way in sys.argv[2:]:
    for size in (1, 4 << 20):
        children[way, size] = os.fork() or run(way, size)
print({case: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for case, pid in children.items()})
"""


def test_the_exit_status_says_whether_a_send_was_lost(tmp_path):
    ways = ["exit", "dropped", "with exit", "with error", "group", "child exit", "child dropped"]
    result = python("-c", PROGRAM, tmp_path, *ways)
    expected = {(way, size): int(size > 1) for way in ways for size in (1, 4 << 20)}
    assert result.stdout == f"{expected}\n", result.stderr
    assert result.stderr.count("closed its channel with tensors unsent") == len(ways)
