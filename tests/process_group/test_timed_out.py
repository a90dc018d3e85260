"""What a receive does after it has timed out or failed."""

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
