"""What a receive does after it has timed out or failed."""

import gc
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.ranks import eventually, run_ranks


def after_a_timeout(before, after):
    """Runs `before` on rank 1, then has 1.0 and 2.0 arrive, and gives its result to `after`."""

    def body(rank):
        rank.init_process_group("shm_tensor", 20)
        (dist.recv if rank.number else dist.send)(torch.ones(1), rank.peer)
        if rank.number == 0:
            rank.hear("timed out")
            for value in (1.0, 2.0):
                dist.send(torch.tensor([value]), 1)
            return rank.meet(), rank.hear("done")
        state = before()
        rank.tell("timed out")
        rank.meet()
        time.sleep(0.1)
        after(*state)
        return rank.tell("done")

    run_ranks(body)


def time_out(work):
    with pytest.raises(shm_tensor.Timeout):
        work.wait(timedelta(seconds=0.05))


def two_posted():
    outs = torch.zeros(2)
    first, second = (dist.irecv(out, 0) for out in outs.split(1))
    time_out(first)
    return outs, first, second


@pytest.mark.parametrize("source", [0, None])
def test_asking_does_not_post_it_again(transport, source):
    def before():
        time_out(work := dist.irecv(abandoned := torch.zeros(1), source))
        assert not work.is_completed()
        return work, abandoned

    def after(work, abandoned):
        assert not work.is_completed()
        dist.recv(fresh := torch.zeros(1), source)
        assert (fresh, abandoned) == (1, 0)

    after_a_timeout(before, after)


def test_it_writes_nothing_though_a_later_one_is_pending_and_both_keep_their_order(transport):
    def after(outs, first, second):
        assert outs[0] == 0
        assert first.wait() and second.wait() and outs.tolist() == [1, 2]

    after_a_timeout(two_posted, after)


@pytest.mark.parametrize(
    "ask", [lambda work: work.wait(), lambda work: eventually(work.is_completed)]
)
def test_a_later_one_that_is_asked_first_takes_its_place_and_it_says_so(transport, ask):
    def after(outs, first, second):
        assert ask(second) and outs.tolist() == [0, 1]
        with pytest.raises(shm_tensor.ShmTensorError, match="has taken its message"):
            first.wait()
        dist.recv(fresh := torch.zeros(1), 0)
        assert fresh == 2 and outs[0] == 0

    after_a_timeout(two_posted, after)


def test_another_threads_receive_is_not_held_up(transport):
    def before():
        outs = torch.zeros(2)
        first = dist.irecv(outs[:1], 0)
        (thread := threading.Thread(target=dist.recv, args=(outs[1:], 0))).start()
        (channel,) = shm_tensor.channels()
        assert eventually(lambda: "waiting" in [record["state"] for record in channel.pending()])
        time_out(first)
        return outs, thread

    def after(outs, thread):
        thread.join(10)
        assert outs.tolist() == [0, 1]

    after_a_timeout(before, after)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", [0, None])
@pytest.mark.parametrize("error", [ValueError, shm_tensor.PeerLost])
def test_a_failed_receive_is_never_just_completed(source, error):
    def body(rank):
        rank.init_process_group("shm_tensor", 20)
        (dist.recv if rank.number else dist.send)(torch.ones(1), rank.peer)
        if rank.number == 0:
            dist.send(torch.ones(2), 1) if error is ValueError else dist.destroy_process_group()
            return rank.hear("done")
        work = dist.irecv(torch.zeros(1), source)
        with pytest.raises(error):
            eventually(work.is_completed)
        assert not work.is_success()
        return rank.tell("done")

    run_ranks(body)


@pytest.mark.parametrize(("source", "rival"), [(0, 0), (0, None), (None, None)])
@pytest.mark.parametrize("is_rival_first", [False, True])
def test_it_never_changes_places_with_a_later_one(source, rival, is_rival_first):
    def before():
        outs = torch.zeros(2)
        first = dist.irecv(outs[:1], source)
        second = dist.irecv(outs[1:], rival) if is_rival_first else None
        time_out(first)
        return outs, first, second

    def after(outs, first, second):
        assert (second or dist.irecv(outs[1:], rival)).wait()
        with pytest.raises(shm_tensor.ShmTensorError, match="has taken its"):
            first.wait()
        assert outs.tolist() == [0, 1]

    after_a_timeout(before, after)


def test_receives_from_any_source_keep_their_order_if_the_last_one_times_out():
    def before():
        outs = torch.zeros(2)
        first, second = map(dist.irecv, outs.split(1))
        time_out(second)
        return outs, first, second

    def after(outs, first, second):
        assert second.wait() and first.wait() and outs.tolist() == [1, 2]

    after_a_timeout(before, after)


def test_a_withdrawn_send_never_follows_a_later_one():
    def body(rank):
        rank.init_process_group("shm_tensor", 2)
        if rank.number == 1:
            rank.hear("timed out")
            dist.recv(out := torch.zeros(1), 0)
            assert out == 2
            return rank.hear("done")
        first = dist.isend(torch.tensor([1.0]), 1)
        with pytest.raises(shm_tensor.Timeout):
            first.wait()
        rank.tell("timed out")
        dist.send(torch.tensor([2.0]), 1)
        with pytest.raises(shm_tensor.ShmTensorError, match="has taken its place"):
            first.wait()
        return rank.tell("done")

    run_ranks(body)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_dropped_receive_that_is_refused_says_so_once(capfd, is_told):
    def after(works):
        if is_told:
            with pytest.raises(ValueError, match="does not fit"):
                works[0].wait()
        works.clear()
        gc.collect()

    after_a_timeout(lambda: [[dist.irecv(torch.zeros(3), 0)]], after)
    assert capfd.readouterr().err.count("does not fit") == (0 if is_told else 1)


ENDS_WHILE_WAITING = """
import sys, threading, time, torch, torch.distributed as dist, shm_tensor
from datetime import timedelta

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(1.5)  # The wait ends meanwhile.

dist.init_process_group("shm_tensor", store=dist.HashStore(), rank=0, world_size=1)
work = dist.irecv(torch.zeros(1))
threading.Thread(target=work.wait, args=[timedelta(seconds=1)], daemon=True).start()
time.sleep(0.1)
sys.slow = Slow()
"""


def test_a_daemon_threads_wait_may_end_while_python_does():
    done = subprocess.run([sys.executable, "-c", ENDS_WHILE_WAITING], timeout=60, check=False)
    assert done.returncode == 0
