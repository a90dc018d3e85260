"""CUDA graph capture."""

import time

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.gpu import Gate, full, needs_gpu, values
from support.ranks import eventually, run_ranks
from support.tensors import MIB

pytestmark = needs_gpu


def refused():
    return pytest.raises(shm_tensor.ShmTensorError, match="during CUDA graph capture")


def test_every_call_is_refused_before_anything_is_sent_or_taken(pair):
    def sender(channel, rank):
        for tag in (0, 1, 2):
            channel.send(full(tag), tag)
        channel.send(torch.ones(3), 3)
        assert values(channel.recv()) == [5] and values(channel.recv()) == [6]

    def receiver(channel, rank):
        out = full(-1)
        channel.recv(3, out=(cpu := torch.empty(3)))
        works = [channel.irecv(1, out=out), channel.irecv(2)]
        calls = [
            lambda: channel.send(out),
            lambda: channel.isend(out),
            lambda: channel.empty(3, device="cuda"),
            lambda: channel.recv(out=out),
            lambda: channel.irecv(out=out),
            lambda: channel.recv(out=torch.empty(1000)),
            channel.recv,
            channel.try_recv,
            *(work.wait for work in works),
        ]
        scratch = full(0)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # Its end raises if a call has broken it.
            scratch.fill_(1)
            for call in calls:
                with refused():
                    call()
            channel.send(cpu.fill_(5))
        channel.send(full(6))
        assert [values(got) for got in (channel.recv(), *(w.wait() for w in works))] == [
            [0],
            [1],
            [2],
        ]

    pair(sender, receiver)


def test_the_process_group_refuses_too_even_before_it_has_connected():
    def body(rank):
        rank.init_process_group("shm_tensor")
        tensor = full(rank.number)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor.fill_(2)
            for call in (dist.isend, dist.irecv):
                with refused():
                    call(tensor, rank.peer)
        rank.meet()

    run_ranks(body)


@pytest.mark.parametrize("numel", [1000, 3 * MIB])
def test_transfers_go_on_during_a_capture_and_do_not_break_it(pair, numel):
    gate = Gate()

    def capture_for_a_while(rank, scratch):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # Unlike torch.cuda.graph, it does not wait for the GPU.
            scratch.fill_(1)
            rank.meet("capturing")
            gate.open()
            time.sleep(0.5)
            graph.capture_end()

    def sender(channel, rank):
        tensor, scratch = full(7, numel), full(0)
        capture_once(scratch)
        gate.hold_current_stream()
        work = channel.isend(tensor)
        capture_for_a_while(rank, scratch)
        work.wait()

    def receiver(channel, rank):
        out, scratch = full(0, numel), full(0)
        capture_once(scratch)
        work = channel.irecv(out=out)
        capture_for_a_while(rank, scratch)
        assert values(work.wait()) == [7]

    def capture_once(scratch):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # The first loads kernels.
            scratch.fill_(1)

    pair(sender, receiver)


def test_a_dropped_receive_that_arrives_during_a_capture_still_orders_its_stream(pair):
    def sender(channel, rank):
        rank.hear("capturing")
        for i in (1, 2):
            channel.send(full(i))

    def receiver(channel, rank):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            out, scratch, before = full(0), full(0), channel.stats()["copies"]
            channel.irecv(out=out)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                scratch.fill_(1)
                rank.tell("capturing")
                assert eventually(lambda: channel.stats()["copies"] > before)
            assert values(channel.recv()) == [2] and values(out) == [1]

    pair(sender, receiver)
