"""Transfers keep their place among a stream's work, and hold up nothing else."""

import time

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.gpu import ON_STAND_IN, Gate, full, needs_gpu, shake_hands, values
from support.ranks import KILLED, die, eventually, run_ranks
from support.tensors import MIB, assert_identical, noise

pytestmark = needs_gpu
only_ipc = pytest.mark.parametrize("route", ["shm"])


@pytest.fixture
def one_queue(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # As Megatron sets it.


@pytest.mark.parametrize("is_expandable", [False] if ON_STAND_IN else [False, True])
def test_a_send_follows_a_slow_producer_on_a_side_stream(pair, is_expandable, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{is_expandable}")
    gate = Gate()

    def sender(channel, rank):
        tensor, side = full(0), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            gate.hold_current_stream()
            channel.isend(tensor.fill_(7))
        address = tensor.data_ptr()
        del tensor
        time.sleep(0.1)
        assert not side.query() and full(0).data_ptr() != address
        gate.open()

    def receiver(channel, rank):
        assert values(channel.recv()) == [7]

    pair(sender, receiver)


def test_a_slow_consumer_gets_every_tensor(pair):
    gate = Gate()

    def sender(channel, rank):
        for i in range(20):
            channel.send(full(i, MIB // 4))
            channel.recv()
        torch.cuda.synchronize()
        gate.open()

    def receiver(channel, rank):
        outs = [full(-1, MIB // 4) for _ in range(20)]
        gate.hold_current_stream()
        for out in outs:
            channel.recv(out=out)
            channel.send(torch.empty(0))
        assert [values(out) for out in outs] == [[i] for i in range(20)]

    pair(sender, receiver)


@only_ipc
def test_neither_host_waits_for_a_gpu_and_a_pool_tensor_is_not_copied(pair):
    gate = Gate()

    def sender(channel, rank):
        pooled, before = channel.empty(1000, device="cuda"), channel.stats()["copies"]
        gate.hold_current_stream()
        channel.send(pooled.fill_(7))
        assert channel.stats()["copies"] == before

    def receiver(channel, rank):
        got = channel.recv()
        assert not torch.cuda.current_stream().query()
        gate.open()
        assert values(got) == [7]

    pair(sender, receiver)


@only_ipc
def test_a_wait_on_another_stream_orders_that_stream(pair):
    gate = Gate()

    def sender(channel, rank):
        tensor, side = full(7), torch.cuda.Stream()
        gate.hold_current_stream()
        work = channel.isend(tensor)
        with torch.cuda.stream(side):
            work.wait()
            tensor.fill_(8)
        assert not eventually(side.query, 0.1)
        rank.hear("asked")
        gate.open()

    def receiver(channel, rank):
        work, side = channel.irecv(), torch.cuda.Stream()
        got = work.wait()
        with torch.cuda.stream(side):
            work.wait()
            assert not eventually(side.query, 0.1)
            rank.tell("asked")
            assert values(got) == [7]

    pair(sender, receiver)


def test_a_tensor_may_be_received_into_the_other_kind_of_device(pair):
    def sender(channel, rank):
        for device in ("cuda", "cpu") * 2:
            channel.send(noise(5000, device=device))

    def receiver(channel, rank):
        for receive in (channel.recv, lambda out: channel.irecv(out=out).wait()):
            for device in ("cpu", "cuda"):
                out = torch.empty(5000, dtype=torch.uint8, device=device)
                assert_identical(receive(out=out), noise(5000, device=device))

    pair(sender, receiver)


@pytest.mark.parametrize("numel", [1000, 3 * MIB])
def test_irecv_fills_out_with_no_further_call_while_the_callers_stream_is_busy(pair, numel):
    gate = Gate()

    def receiver(channel, rank):
        out, side = full(0, numel), torch.cuda.Stream()
        torch.cuda.synchronize()
        work = channel.irecv(out=out)
        gate.hold_current_stream()
        with torch.cuda.stream(side):
            # It asks nothing of the channel. The stand-in runs a copy once some stream is asked.
            pool = [torch.cuda.Stream(priority=-100) for _ in range(32)]
            assert eventually(lambda: [s.query() for s in pool] and values(out) == [7])
        assert eventually(work.is_completed)
        gate.open()

    pair(lambda channel, _: channel.send(full(7, numel)), receiver)


def test_irecv_follows_the_work_before_it_and_is_complete_only_once_copied(pair):
    gate = Gate()

    def receiver(channel, rank):
        out = full(0)
        gate.hold_current_stream()
        work = channel.irecv(out=out.fill_(1))
        assert work.wait() is out
        assert not eventually(work.is_completed, 0.1)
        gate.open()
        assert values(out) == [7] and eventually(work.is_completed)

    pair(lambda channel, _: channel.send(full(7)), receiver)


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_dropped_irecv_has_filled_out_by_the_next_receive(pair, is_delivered):
    def sender(channel, rank):
        rank.hear("posted")
        for i in range(2):
            channel.send(full(i + 1))

    def receiver(channel, rank):
        out, before = full(0), channel.stats()["copies"]
        work = channel.irecv(out=out)
        if is_delivered:
            rank.tell("posted")
            assert eventually(lambda: channel.stats()["copies"] > before)
        del work
        rank.tell("posted")
        assert values(channel.recv()) == [2] and values(out) == [1]

    pair(sender, receiver)


@only_ipc
def test_dropped_receives_give_the_pool_its_room_back(pair):
    def sender(channel, rank):
        for _ in range(12):  # Three times the pool.
            channel.send(full(1, MIB // 4))
            torch.cuda.synchronize()

        def has_room_for_a_whole_pool():
            misses = channel.stats()["pool_misses"]
            channel.empty(MIB, device="cuda")
            return channel.stats()["pool_misses"] == misses

        assert eventually(has_room_for_a_whole_pool)

    def receiver(channel, rank):
        for _ in range(12):
            channel.irecv()

    pair(sender, receiver)


@pytest.mark.usefixtures("one_queue")
@pytest.mark.parametrize("numel", [1000, 3 * MIB])
def test_a_collective_after_isend_does_not_hold_the_tensor_up(pair, numel):
    collective = Gate()

    def sender(channel, rank):
        work = channel.isend(full(7, numel))
        collective.hold_current_stream()
        assert values(full(1)) == [1]
        work.wait()

    def receiver(channel, rank):
        assert values(channel.recv()) == [7]
        collective.open()

    pair(sender, receiver)


@pytest.mark.usefixtures("one_queue")
def test_a_collective_does_not_hold_up_an_isend_that_was_posted_before_the_peer_came():
    collective = Gate()

    def body(rank):
        rank.init_process_group("shm_tensor")
        tensor, empty = full(7 - rank.number, 2000), full(0, 0)
        if rank.number == 0:
            works = [dist.isend(sent, 1) for sent in (tensor[::2], empty)]
            collective.hold_current_stream()
            rank.tell("posted")
            assert all(work.wait() for work in works)
        else:
            rank.hear("posted")
            dist.recv(tensor[:1000], 0)
            dist.recv(empty, 0)
            assert values(tensor[:1000]) == [7]
            collective.open()
        rank.meet()

    run_ranks(body, seconds=45)


@only_ipc
@pytest.mark.usefixtures("one_queue")
def test_a_posted_irecv_does_not_hold_up_the_work_that_its_sender_waits_for(pair):
    collective = Gate()

    def sender(channel, rank):
        collective.hold_current_stream()
        channel.isend(full(7))
        channel.send(torch.empty(0), 1)

    def receiver(channel, rank):
        work = channel.irecv(out=full(0))
        channel.recv(1)
        assert not eventually(work.is_completed, 0.1)
        assert values(full(1)) == [1]
        collective.open()
        assert values(work.wait()) == [7]

    pair(sender, receiver)


def test_no_wait_on_a_stuck_gpu_outlasts_its_timeout(route):
    gate = Gate()

    def body(rank):
        channel = rank.connect(timeout=3)
        shake_hands(channel)
        if rank.number == 1:
            return rank.hear("done")
        tensor = full(1, 3 * MIB)
        gate.hold_current_stream()
        work = channel.isend(tensor)
        with pytest.raises(shm_tensor.Timeout, match="GPU has not finished"):
            work.wait(0.1)
        with pytest.raises(shm_tensor.Timeout):
            channel.close()
        gate.open()
        return rank.tell("done")

    run_ranks(body, transport=route, seconds=45)


STAYS_STUCK = pytest.mark.xfail(
    raises=TimeoutError,
    strict=ON_STAND_IN,
    reason="with one queue, what would free the stream is queued behind its wait",
)


@pytest.mark.parametrize("queues", ["8", pytest.param("1", marks=STAYS_STUCK)])
def test_a_peer_is_killed_under_a_waiting_stream(queues, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    gate = Gate()

    def body(rank):
        channel = rank.connect()
        shake_hands(channel)
        if rank.number == 0:
            gate.hold_current_stream()
            channel.send(full(1))
            rank.hear("queued")
            die()
        channel.recv()
        assert not torch.cuda.current_stream().query()
        rank.tell("queued")
        with pytest.raises(shm_tensor.PeerLost):
            channel.recv()
        return eventually(torch.cuda.current_stream().query)

    killed, is_free = run_ranks(body, may_die=[0], seconds=45)
    assert killed == KILLED
    if not is_free:
        raise TimeoutError("the stream still waits for the dead peer")
