"""Whenever a signal's handler raises, a call has either returned its result or done nothing."""

import random
import signal
import sys
import threading
import time

import pytest
import torch

from support.ranks import both_ends, eventually, run_ranks

ROUNDS = 400
SIZES = [1, 1, 5_000, 100_000, 400_000]  # The last two do not fit the pool.
at_any_instant = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="this Python runs handlers as any function returns"
)


class Alarm:
    """Interrupts a block at a seeded random time, or not at all."""

    def __init__(self, seed):
        self.count = 0
        self._choose, self._is_armed = random.Random(seed), False
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, *_):
        if self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt

    def attempt(self, block):
        try:
            self._is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 10 ** self._choose.uniform(-5.5, -1.5))
            block()
            self._is_armed = False
            time.sleep(0)  # An exception that was put off until after the call is raised here.
        except KeyboardInterrupt:
            self.count += 1


def message(index):
    return torch.full((random.Random(index).choice(SIZES),), index)


def dawdle(index):
    time.sleep(random.Random(-index).choice([0, 0, 0.0002, 0.002]))


def is_message(tensor, index):
    return torch.equal(tensor, message(index))


@pytest.mark.slow
@at_any_instant
@pytest.mark.parametrize("call", ["recv", "recv into out", "irecv", "try_recv"])
def test_an_interrupted_receive_has_taken_nothing(exchange, call):
    def sender(channel):
        for index in range(ROUNDS):
            dawdle(index)
            channel.send(message(index))

    def receiver(channel):
        alarm = Alarm(seed=1)
        got = work = None

        def receive():
            nonlocal got, work
            if call == "irecv":
                if work is None:
                    work = channel.irecv()
                got = work.wait()
            elif call == "try_recv":
                got = channel.try_recv()
            else:
                got = channel.recv(out=out)

        for index in range(ROUNDS):
            got = work = None
            out = torch.empty_like(message(index)) if call == "recv into out" else None
            while got is None:
                alarm.attempt(receive)
            assert is_message(got, index), f"message {index} was lost"
        return alarm.count

    assert exchange(sender, receiver, pool_bytes=1 << 19, backlog_bytes=0)[1] > ROUNDS / 10


@at_any_instant
@pytest.mark.parametrize("call", ["send", "isend"])
def test_an_interrupted_send_has_not_been_sent(exchange, call):
    def sender(channel):
        alarm = Alarm(seed=2)
        is_sent, work = False, None

        def send():
            nonlocal is_sent, work
            if call == "send":
                channel.send(tensor)
            else:
                if work is None:
                    work = channel.isend(tensor)
                work.wait()
            is_sent = True

        # The faster a send is, the more of them it takes to meet enough interrupts.
        for index in range(20 * ROUNDS):
            is_sent, work, tensor = False, None, message(index)
            while not is_sent:
                alarm.attempt(send)
            if index >= ROUNDS and alarm.count > ROUNDS / 10:
                break
        channel.send(torch.empty(0))
        return alarm.count

    def receiver(channel):
        index = 0
        while (tensor := channel.recv()).numel() > 0:
            assert is_message(tensor, index), f"message {index - 1} came twice"
            dawdle(index := index + 1)
        assert index > ROUNDS

    assert exchange(sender, receiver, pool_bytes=1 << 19, backlog_bytes=0)[0] > ROUNDS / 10


@pytest.mark.parametrize("call", ["plain", "with *args"])
def test_a_signal_is_not_lost_when_the_call_completes_first(call):
    def body(_):
        sender, receiver = both_ends()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for index in range(10):
            threading.Timer(0.02 + 0.004 * index, sender.send, [torch.tensor(index)]).start()
            got = None
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                got = receiver.recv() if call == "plain" else receiver.recv(*[0])
                eventually(lambda: False)
            assert (receiver.recv(timeout=5) if got is None else got) == index
        return receiver.try_recv()

    assert run_ranks(body, 1) == [None]


def test_a_signal_that_comes_during_the_copy_is_raised_after_the_result_is_stored():
    def body(_):
        sender, receiver = both_ends(pool_bytes=128 << 20)
        tensor, out, got = torch.ones(16 << 20), torch.empty(16 << 20), None
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sender.send(tensor)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            got = receiver.recv(out=out)  # Such a call looks for signals as it returns.
            eventually(lambda: False)
        return (got is out) != (receiver.try_recv() is not None)

    assert run_ranks(body, 1) == [True]
