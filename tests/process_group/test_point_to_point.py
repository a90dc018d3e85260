"""Sends and receives give what they give on gloo, and lose nothing where gloo does."""

import random
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.ranks import run_ranks

SOON = timedelta(seconds=0.2)


def received(source=None, tag=0, size=1):
    out = torch.zeros(size)
    return dist.recv(out, source, tag=tag), out.tolist()


def test_receives_from_any_source_are_matched_in_the_order_posted(beside_gloo, transport):
    def body(rank):
        outs = torch.zeros(4)
        works = [] if rank.number else [dist.irecv(out) for out in outs.split(1)]
        for turn, sender in enumerate((2, 1, 1, 2)):
            dist.barrier()
            if rank.number == sender:
                dist.send(torch.tensor([turn + 1.0]), 0)
            while rank.number == 0 and outs.count_nonzero() <= turn:  # With no wait().
                time.sleep(0.001)
        for work in reversed(works):
            work.wait()
        return outs.tolist(), [work._source_rank() for work in works]

    assert beside_gloo(body, 3)[0] == ([1, 2, 3, 4], [2, 1, 1, 2])


def test_a_receive_from_any_source_keeps_to_its_tag_and_gives_the_global_rank(beside_gloo):
    def body(rank):
        group, out = dist.new_group([1, 2]), torch.zeros(2)
        if rank.number == 2:
            for work in [dist.isend(torch.tensor([tag + 0.5]), 1, group, tag) for tag in (7, 8)]:
                work.wait()
        if rank.number == 1:
            return [dist.recv(out[tag - 7 :][:1], None, group, tag) for tag in (8, 7)], out.tolist()
        return None

    assert beside_gloo(body, 3)[1] == ([2, 2], [7.5, 8.5])


def test_hundreds_of_messages_from_several_ranks_each_arrive_once(beside_gloo, transport):
    def body(rank):
        if rank.number:
            for index in range(300):
                dist.send(torch.tensor([rank.number, index + 0.0]), 0)
            return None
        choose, got = random.Random(0), {1: [], 2: [], 3: []}
        while left := 900 - sum(map(len, got.values())):
            outs = torch.zeros(min(choose.randint(1, 5), left), 2)
            for out, work in [(out, dist.irecv(out)) for out in outs]:
                work.wait()
                assert work._source_rank() == out[0]
                got[work._source_rank()].append(int(out[1]))
        return got

    assert beside_gloo(body, 4)[0] == {sender: list(range(300)) for sender in (1, 2, 3)}


def test_a_receive_from_any_source_is_posted_before_its_wait(beside_gloo):
    def body(rank):
        out = torch.zeros(1)
        work = dist.irecv(out) if rank.number else dist.send(out + 1, 1)
        dist.barrier()
        return work and (work.wait(), out.item())

    assert beside_gloo(body, timeout=10) == [None, (True, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("early", ["send", "receive", "receive from any"])
def test_an_operation_may_be_posted_longer_than_the_timeout_before_its_peers(beside_gloo, early):
    def body(rank):
        value, is_sender = torch.tensor([rank.number + 1.0]), (early == "send") != rank.number
        rank.meet()
        time.sleep(2.5 * rank.number)
        source = None if early == "receive from any" else rank.peer
        work = dist.isend(value, rank.peer) if is_sender else dist.irecv(value, source)
        rank.meet("posted")
        work.wait()
        return value.item()

    assert beside_gloo(body, timeout=2) == [1 if early == "send" else 2] * 2


@pytest.mark.filterwarnings("ignore")
def test_a_finished_work_reports_success(beside_gloo):
    def body(rank):
        work = (dist.irecv if rank.number else dist.isend)(torch.ones(1), rank.peer)
        return work.wait(), work.is_completed(), work.is_success()

    assert beside_gloo(body) == [(True, True, True)] * 2


def test_the_shapes_and_strides_may_differ(beside_gloo, transport):
    def body(rank):
        out = torch.zeros(3, 2)
        dist.recv(out, 0) if rank.number else dist.send(torch.arange(6.0).view(2, 3), 1)
        return out.tolist()

    assert beside_gloo(body)[1] == [[0, 1], [2, 3], [4, 5]]


def test_a_buffer_that_autograd_saved_may_be_received_into(beside_gloo):
    def body(rank):
        weight, buffer = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (weight * buffer).sum()
        dist.recv(buffer, 0) if rank.number else dist.send(3 * buffer, 1)
        loss.backward()
        return weight.grad.tolist()

    assert beside_gloo(body) == [[1, 1], [3, 3]]


def test_threads_exchange_at_once_each_under_its_tag(beside_gloo):
    def body(rank):
        totals = torch.zeros(4)

        def exchange(tag):
            for step in range(200):
                out, mine = torch.zeros(1), torch.tensor([tag + step + 0.0])
                sending = dist.isend(mine, rank.peer, tag=tag)
                dist.recv(out, rank.peer, tag=tag)
                sending.wait()
                totals[tag] += out[0]

        threads = [threading.Thread(target=exchange, args=(tag,)) for tag in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals.tolist()

    assert beside_gloo(body) == [[19900 + 200 * tag for tag in range(4)]] * 2


def test_python_objects_cross(beside_gloo):
    def body(rank):
        objects = [None, None] if rank.number else ["text", {"shape": (3, 4)}]
        (dist.recv_object_list if rank.number else dist.send_object_list)(objects, rank.peer)
        return objects

    assert beside_gloo(body) == [["text", {"shape": (3, 4)}]] * 2


# Gloo fails each of the following: it ends the process, or breaks the connection.


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_a_rank_sends_to_itself(size):
    def body(rank):
        rank.init_process_group("shm_tensor")
        sent, outs = torch.arange(size), torch.zeros(2, size, dtype=torch.int64)
        operations = [
            dist.P2POp(dist.irecv, outs[0], rank.number),
            dist.P2POp(dist.isend, sent, rank.number),
        ]
        works = [*dist.batch_isend_irecv(operations), dist.isend(sent, rank.number)]
        works.append(dist.irecv(outs[1]))
        assert all(work.wait() for work in works) and works[-1]._source_rank() == rank.number
        assert (outs == sent).all()

    run_ranks(body)


@pytest.mark.parametrize("source", [0, None])
@pytest.mark.parametrize("connected", [False, True])
def test_a_receive_that_timed_out_swallows_nothing(transport, source, connected):
    def body(rank):
        rank.init_process_group("shm_tensor", 2)
        if rank.number == 0:
            if connected:
                dist.send(torch.ones(1), 1)
            rank.hear("gave up")
            for value in (2.0, 3.0):
                dist.send(torch.tensor([value]), 1)
            return rank.hear("done")
        assert not connected or received(0) == (0, [1])
        abandoned, kept = torch.zeros(1), torch.zeros(1)
        with pytest.raises(shm_tensor.Timeout):
            dist.recv(abandoned, source)
        work = dist.irecv(kept, source)
        with pytest.raises(shm_tensor.Timeout):
            work.wait(SOON)
        rank.tell("gave up")
        assert work.wait() and (abandoned, kept) == (0, 2)
        assert received(source) == (0, [3])
        return rank.tell("done")

    run_ranks(body)


def test_a_send_that_timed_out_is_not_doubled_by_a_second_try():
    def body(rank):
        rank.init_process_group("shm_tensor", 2)
        if rank.number == 0:
            with pytest.raises(shm_tensor.Timeout):
                dist.send(torch.tensor([1.0]), 1)
            rank.tell("gave up")
            dist.send(torch.tensor([2.0]), 1)
            return rank.hear("done")
        rank.hear("gave up")
        assert received(0) == (0, [2])
        return rank.tell("done")

    run_ranks(body)


@pytest.mark.parametrize("source", [0, None])
def test_another_dtype_or_size_is_refused_and_the_message_stays(transport, source):
    def body(rank):
        rank.init_process_group("shm_tensor", 20)
        if rank.number == 0:
            dist.send(torch.ones(3), 1)
        else:
            for out in (
                torch.zeros(2),
                torch.zeros(4),
                torch.zeros(3).int(),
                torch.zeros(6).half(),
            ):
                with pytest.raises(ValueError, match=r"the message is Float\[3\]"):
                    dist.recv(out, source)
                assert not out.any()
            assert received(source, size=3) == (0, [1, 1, 1])
        dist.barrier()

    run_ranks(body)


@pytest.mark.slow
@pytest.mark.parametrize("hurried", ["send", "receive", "receive from any"])
def test_a_timeout_at_the_moment_of_success_neither_loses_nor_doubles(
    transport, hurried, monkeypatch
):
    rounds = 1500
    monkeypatch.setenv("SHM_TENSOR_POOL_BYTES", "1m")
    monkeypatch.setenv("SHM_TENSOR_BACKLOG_BYTES", "0")

    def body(rank):
        rank.init_process_group("shm_tensor", 30)
        source = None if hurried == "receive from any" else 0
        transfer = partial(dist.recv, src=source) if rank.number else partial(dist.send, dst=1)
        values, seen, timeouts = torch.zeros(20_000, dtype=torch.long), [], 0
        transfer(values)
        dist.barrier()
        is_hurried = (hurried == "send") != rank.number
        if is_hurried:
            dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=1))
        pauses = random.Random(0)
        while seen[-1:] != [rounds - 1]:
            time.sleep(0 if is_hurried else pauses.uniform(0, 0.003))
            if not is_hurried and not seen:
                rank.hear("timed out")  # So some are sure, however slow the other rank is.
            if not is_hurried and len(seen) % 50 == 0:
                time.sleep(0.03)
            try:
                transfer(values.fill_(len(seen)))
                seen.append(int(values[-1]))
            except shm_tensor.Timeout:
                timeouts += 1
                assert is_hurried and timeouts < 20_000
                if timeouts == 20:
                    rank.tell("timed out")
        rank.meet()
        return seen == list(range(rounds)), timeouts

    (sent, one), (arrived, other) = run_ranks(body)
    assert sent and arrived and one + other > 10
