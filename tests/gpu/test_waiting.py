"""A GPU that is late holds up only the receive that needs it, and only for the time allowed."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.gpu import Gate, full, needs_gpu, shake_hands, values
from support.ranks import eventually, run_ranks

pytestmark = needs_gpu
only_ipc = pytest.mark.parametrize("route", ["shm"])


@only_ipc
@pytest.mark.parametrize("queues", ["8", "1"])
def test_no_tag_waits_for_the_gpu_work_of_another(pair, queues, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    gate = Gate()

    def sender(channel, rank):
        channel.send(full(2), 2)
        gate.hold_current_stream()
        channel.send(full(1), 1)
        rank.tell("sent")

    def receiver(channel, rank):
        late = channel.irecv(1, out=full(0))
        rank.hear("sent")
        assert values(channel.irecv(2, out=full(0)).wait()) == [2]
        gate.open()
        assert values(late.wait()) == [1]

    pair(sender, receiver)


@only_ipc
def test_a_wait_on_one_stream_does_not_hold_up_a_wait_on_another(pair):
    gate = Gate()

    def sender(channel, rank):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = full(1)
            gate.hold_current_stream()
            channel.send(tensor, 1)
        channel.send(full(2), 2)

    def receiver(channel, rank):
        late, out = channel.irecv(1, out=full(0)), full(0)
        with torch.cuda.stream(torch.cuda.Stream()):
            late.wait()
        assert values(channel.irecv(2, out=out).wait()) == [2]
        gate.open()
        assert values(late.wait()) == [1]

    pair(sender, receiver)


def test_two_receives_with_one_tag_keep_their_order_on_any_streams(pair):
    gate = Gate()

    def sender(channel, rank):
        for i in (1, 2):
            channel.send(full(i))

    def receiver(channel, rank):
        out = full(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            gate.hold_current_stream()
            channel.irecv(out=out).wait()
        channel.irecv(out=out).wait()
        assert not eventually(torch.cuda.current_stream().query, 0.1)
        gate.open()
        torch.cuda.synchronize()
        assert values(out) == [2]

    pair(sender, receiver)


@pytest.mark.parametrize(
    ("verify", "device"), [(False, "cpu"), (True, None), (True, "cuda"), (True, "dropped")]
)
def test_polls_and_short_waits_do_not_wait_for_the_senders_gpu(verify, device):
    gate = Gate()

    def body(rank):
        with rank.connect(verify=verify, timeout=600) as channel:  # Longer than the test's limit.
            shake_hands(channel)
            if rank.number == 0:
                gate.hold_current_stream()
                channel.send(full(7))
                channel.send(torch.ones(1), 1)
            elif device == "dropped":
                channel.irecv(out=(out := full(0)))
                assert values(channel.recv(1, timeout=2)) == [1] and channel.try_recv(2) is None
                gate.open()
                assert eventually(lambda: channel.try_recv(2) is None and values(out) == [7])
            else:
                work = channel.irecv(out=device and torch.zeros(1000, device=device))
                channel.recv(1)
                assert not work.is_completed()
                with pytest.raises(shm_tensor.Timeout, match="waiting for a GPU"):
                    work.wait(0.05)
                gate.open()
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert values(work.wait()) == [7]
            rank.meet()

    run_ranks(body, seconds=45)


@pytest.mark.parametrize("way", ["channel", "backend"])
@pytest.mark.parametrize(("verify", "device"), [(False, "cpu"), (True, "cpu"), (True, "cuda")])
def test_a_receive_that_gives_up_on_the_gpu_keeps_the_message(way, verify, device, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_VERIFY", str(int(verify)))
    gate = Gate()

    def body(rank):
        rank.init_process_group("shm_tensor")
        (dist.recv if rank.number else dist.send)(torch.ones(1), rank.peer)
        (channel,) = shm_tensor.channels()
        shake_hands(channel)
        if rank.number == 0:
            gate.hold_current_stream()
            for value in (7, 8):
                channel.send(full(value))
            return rank.meet("sent"), rank.meet()
        abandoned = torch.zeros(1000, device=device)
        rank.meet("sent")
        with pytest.raises(shm_tensor.Timeout, match="waiting for a GPU"):
            if way == "channel":
                channel.recv(out=abandoned, timeout=0.1)
            else:
                dist.irecv(abandoned, 0).wait(timedelta(seconds=0.1))
        gate.open()
        assert values(channel.recv(out=full(0))) == [7] and values(channel.recv()) == [8]
        torch.cuda.synchronize()
        assert values(abandoned) == [0]
        return rank.meet()

    run_ranks(body, seconds=45)


def test_a_receive_that_is_posted_before_the_handshake_needs_no_wait():
    def body(rank):
        rank.init_process_group("shm_tensor")
        out = full(rank.number * 7)
        work = None if rank.number else dist.irecv(out, 1)
        rank.meet("posted")
        if rank.number:
            dist.send(out, 0)
        else:
            assert eventually(lambda: shm_tensor.channels()[0].stats()["copies"] > 0)
            torch.cuda.synchronize()
            assert values(out) == [7] and work.wait()
        rank.meet()

    run_ranks(body, seconds=45)
