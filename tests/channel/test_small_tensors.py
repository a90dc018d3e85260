"""Small tensors take shortcuts, which must not change what a call does."""

import random

import pytest
import torch

import shm_tensor
from support.ranks import both_ends, run_ranks
from support.tensors import assert_identical


@pytest.mark.parametrize("verify", [False, True])
def test_every_mix_of_ways_and_sizes_keeps_order_and_bytes(exchange, verify):
    choose = random.Random(1)
    sizes = [0, 1, 63, 64, 127, 128, 129, 4096, 16 << 10, (16 << 10) + 1, 100_000, 300_000]
    plan = [(choose.choice(sizes), choose.randrange(9), choose.random()) for _ in range(1500)]

    def message(index):
        size, ones, _ = plan[index]
        return (torch.arange(size) + index).to(torch.uint8).reshape([1] * ones + [size])

    def sender(channel):
        for index, (_, _, dice) in enumerate(plan):
            channel.send(message(index)) if dice < 0.7 else channel.isend(message(index)).wait()
            if index % 3 == 0 and index < 900:  # At first in step, and then far ahead.
                channel.recv(1)

    def receiver(channel):
        for index in range(len(plan)):
            out = None if index % 5 == 0 else torch.empty_like(message(index))
            assert_identical(channel.recv(out=out), message(index))
            if index % 3 == 0 and index < 900:
                channel.send(torch.ones(1), 1)

    exchange(sender, receiver, verify=verify)


def test_tiny_messages_that_nobody_asks_for_are_under_flow_control():
    def body(_):
        sender, receiver = both_ends(pool_bytes=4096, backlog_bytes=0, timeout=1)
        with pytest.raises(shm_tensor.Timeout, match="backlog"):
            for count in range(100_000):
                sender.send(torch.tensor(count))
        assert [int(receiver.recv()) for _ in range(count)] == list(range(count))
        sender.send(torch.ones(1))
        assert sender.history()[-1]["route"] == "ring"

    run_ranks(body, 1)


@pytest.mark.parametrize("numel", [4, 1000])
def test_out_is_checked_and_counts_as_written_as_for_any_size(numel):
    def body(_):
        sender, receiver = both_ends()
        values = torch.arange(float(numel))
        sender.send(values)
        for wrong in (torch.ones(numel, dtype=torch.int32), torch.ones(2, numel // 2)):
            with pytest.raises(ValueError, match="still there"):
                receiver.recv(out=wrong)
        assert_identical(receiver.recv(out=torch.ones(numel)), values)

        leaf = torch.ones(numel, requires_grad=True)
        square = (leaf * leaf).sum()
        sender.send(values)
        assert receiver.recv(out=leaf) is leaf
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            square.backward()

        whole = torch.zeros(numel + 2)
        sender.send(torch.cat([values, values])[numel:])
        receiver.recv(out=whole[1:-1])
        assert whole.tolist() == [0, *values.tolist(), 0]

        sender.send(torch.complex(values, values).conj())
        got = receiver.recv(out=torch.empty(numel, dtype=torch.complex64))
        assert torch.equal(got.imag, -values)

        original = torch.zeros(numel)
        sender.send(values)
        assert_identical(receiver.recv(out=original._lazy_clone()), values)
        assert not original.any()

        with torch.inference_mode():
            sender.send(values + 0)
            assert torch.equal(receiver.recv(out=torch.ones(numel)), values)

        freed = torch.ones(numel)
        freed.untyped_storage().resize_(0)
        sender.send(values)
        for call in (lambda: sender.send(freed), lambda: receiver.recv(out=freed)):
            with pytest.raises(TypeError, match="freed"):
                call()

    run_ranks(body, 1)


def test_a_posted_receive_goes_before_a_blocking_one_and_a_closed_peer_is_seen_at_once():
    def body(_):
        sender, receiver = both_ends()
        for _ in range(200):
            work = receiver.irecv()
            for value in (1, 2):
                sender.send(torch.tensor(value))
            assert (receiver.recv(out=torch.tensor(0)), work.wait()) == (2, 1)
        receiver.close()
        with pytest.raises(shm_tensor.PeerLost):
            sender.send(torch.tensor(3))

    run_ranks(body, 1)
