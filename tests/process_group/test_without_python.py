"""On an open channel, a transfer runs no Python and needs no GIL."""

import ctypes
import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support.ranks import run_ranks
from support.tensors import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_no_function_of_the_package_is_called(size, device):
    def body(rank):
        rank.init_process_group("shm_tensor")
        tensor, out, files = (
            torch.ones(size, device=device),
            torch.zeros(size, device=device),
            set(),
        )

        def exchange():
            for source in (rank.peer, None):
                works = [dist.irecv(out, source), dist.isend(tensor, rank.peer)]
                assert all((work.is_completed(), work.wait())[1] for work in works)
            time.sleep(0.01)

        for _ in range(10):  # Opens the channel, and settles the route of CUDA tensors.
            exchange()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        exchange()
        sys.setprofile(None)
        rank.meet()
        assert any(file.endswith("distributed_c10d.py") for file in files)
        return [file for file in files if "/shm_tensor/" in file.partition("site")[2]]

    assert run_ranks(body) == [[], []]


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_send_arrives_while_another_thread_keeps_the_gil(size):
    rounds, (reader, writer) = 30, os.pipe()

    def body(rank):
        rank.init_process_group("shm_tensor", 20)
        tensor, world = torch.ones(size), dist.group.WORLD
        if rank.number == 1:
            for _ in range(rounds + 1):
                dist.recv(tensor, 0)
                os.write(writer, b"x")
            return rank.meet()
        dist.send(tensor, 1)
        os.read(reader, 1)
        sys.setswitchinterval(100)
        for _ in range(rounds):
            # The other thread gets the GIL as torch lets go of it, and keeps it until the arrival.
            (go := threading.Lock()).acquire()
            read = ctypes.PyDLL(None).read
            keep = lambda go=go, read=read: go.acquire() and read(reader, ctypes.c_buffer(1), 1)  # noqa: E731
            (thread := threading.Thread(target=keep)).start()
            go.release()
            sum(range(100_000))
            world.send([tensor], 1, 0).wait()
            thread.join()
        return rank.meet()

    run_ranks(body, seconds=30)
