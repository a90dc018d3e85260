"""Channel.pending() and history()."""

import threading
import time
from datetime import timedelta

import pytest
import torch

import shm_tensor
from support.ranks import both_ends, die, eventually, run_ranks


def columns(records, *names):
    return [tuple(record[name] for name in names) for record in records]


def test_the_history_describes_each_transfer_alike_on_both_ranks(exchange):
    tensors = [
        torch.ones(2, 3, dtype=torch.bfloat16),
        torch.ones(40, 50).t(),
        torch.ones([1] * 11 + [300], dtype=torch.int64),
        torch.ones(2 << 20, dtype=torch.uint8),
    ]

    def sender(channel):
        for tag, tensor in enumerate(tensors):
            channel.send(tensor, tag)
        return channel.history()

    def receiver(channel):
        for tag, tensor in enumerate(tensors):
            channel.recv(tag, out=torch.empty(tensor.shape, dtype=tensor.dtype))
        return channel.history()

    began = time.time()
    histories = exchange(sender, receiver, pool_bytes=1 << 20)
    for direction, history in zip(("send", "recv"), histories, strict=True):
        assert columns(history, "tag", "dtype", "shape", "bytes", "route", "message") == [
            (0, "bfloat16", [2, 3], 12, "ring", 1),
            (1, "float32", [50, 40], 8000, "block", 2),
            (2, "int64", [1] * 11 + [300], 2400, "block", 3),
            (3, "uint8", [2 << 20], 2 << 20, "pieces", 4),
        ]
        for record in history:
            assert (record["direction"], record["state"]) == (direction, "done")
            assert began < record["started"] <= record["finished"] < time.time()


def test_the_history_keeps_the_last_operations_in_order_also_after_the_close():
    def body(_):
        sender, receiver = both_ends()
        for tag in range(700):
            sender.send(torch.ones(1), tag)
            receiver.recv(tag)
        sender.close()
        return [[record["tag"] for record in end.history()] for end in (sender, receiver)]

    assert run_ranks(body, 1) == [[list(range(444, 700))] * 2]


def test_pending_tells_posted_waiting_polling_timed_out_and_unasked_apart(on_ranks):
    def body(rank):
        channel = rank.connect()
        if rank.number == 1:
            channel.send(torch.ones(3), tag=5)
            return rank.hear("done")
        works = [channel.irecv(1, out=torch.ones(2)), channel.irecv(4)]
        threading.Thread(target=channel.recv, args=[2], daemon=True).start()
        with pytest.raises(shm_tensor.Timeout):
            works[1].wait(0.01)

        def states():
            channel.try_recv(3)
            return sorted(columns(channel.pending(), "tag", "state", "bytes"))

        expected = [(1, "posted", 8), (2, "waiting", None), (3, "polling", None)]
        expected += [(4, "timeout", None), (5, "unasked", 12)]
        assert eventually(lambda: states() == expected), states()
        assert channel.history() == []
        channel.recv(5)
        assert eventually(lambda: [r["tag"] for r in channel.pending()].count(3) == 0)
        assert sorted(record["tag"] for record in channel.pending()) == [1, 2, 4]
        return rank.tell("done")

    on_ranks(body)


def test_a_wait_is_told_from_the_time_before_it(exchange):
    def sender(channel):
        channel.recv(9)
        time.sleep(0.2)
        channel.send(torch.ones(1))

    def receiver(channel):
        work = channel.irecv()
        time.sleep(0.1)
        channel.send(torch.ones(1), 9)
        work.wait()
        return next(record for record in channel.history() if record["direction"] == "recv")

    record = exchange(sender, receiver)[1]
    assert record["wait_began"] - record["started"] >= 0.1
    assert record["finished"] - record["started"] >= 0.3


def test_each_way_to_fail_has_its_state_and_its_error(on_ranks):
    def body(rank):
        channel = rank.connect()
        if rank.number == 1:
            channel.send(torch.ones(3), 1)
            rank.hear("die")
            die()
        with pytest.raises(ValueError):
            channel.recv(1, out=torch.ones(4))
        with pytest.raises(shm_tensor.Timeout) as timeout:
            channel.recv(2, timeout=0.01)
        rank.tell("die")
        with pytest.raises(shm_tensor.PeerLost) as loss:
            channel.recv(3)
        history = channel.history()
        assert columns(history, "tag", "state") == [(1, "failed"), (2, "timeout"), (3, "peer_lost")]
        assert [r["error"] for r in history[1:]] == [str(timeout.value), str(loss.value)]
        channel.close()
        assert columns(channel.pending(), "tag", "state") == [(1, "unasked")]

    on_ranks(body, may_die=[1])


def test_a_full_backlog_shows_on_both_sides():
    def body(_):
        sender, receiver = both_ends(backlog_bytes=0)
        work = sender.isend(torch.ones(8 << 20, dtype=torch.uint8))
        for end in (sender, receiver):
            assert eventually(lambda end=end: columns(end.pending(), "backlog_full") == [(True,)])
        receiver.recv()
        work.wait()
        assert sender.pending() == receiver.pending() == []

    run_ranks(body, 1)


def test_operations_before_the_handshake_are_recorded_once():
    def body(rank):
        rank.init_process_group("shm_tensor")
        if rank.number == 1:
            rank.hear("late")
            return torch.distributed.recv(torch.ones(5), 0, tag=7)
        work = torch.distributed.isend(torch.ones(5), 1, tag=7)
        (channel,) = shm_tensor.channels()
        assert columns(channel.pending(), "direction", "tag", "bytes") == [("send", 7, 20)]
        rank.tell("late")
        work.wait()
        assert channel.pending() == []
        assert columns(channel.history(), "tag", "state") == [(7, "done")]
        return None

    run_ranks(body)


def test_a_receive_from_any_source_is_recorded_where_it_was_served_or_timed_out():
    def body(rank):
        rank.init_process_group("shm_tensor")
        if rank.number > 0:
            torch.distributed.send(torch.ones(1), 0, tag=rank.number)
            return rank.meet()
        for tag in (1, 2):
            torch.distributed.recv(torch.ones(1), tag=tag)
        with pytest.raises(shm_tensor.Timeout):
            torch.distributed.irecv(torch.ones(1), tag=3).wait(timedelta(seconds=0.1))
        histories = [
            columns(c.history(), "tag", "state", "any_source") for c in shm_tensor.channels()
        ]
        rank.meet()
        return sorted(histories)

    assert run_ranks(body, 3)[0] == [[(tag, "done", True), (3, "timeout", True)] for tag in (1, 2)]


def test_a_pipeline_names_stage_direction_and_microbatch_in_records_and_errors():
    def body(rank):
        rank.init_process_group()
        ends = (None, 1) if rank.number == 0 else (0, None)
        stage = {"stage": 1} if rank.number else {}
        with shm_tensor.pipeline.connect(*ends, pool_bytes=1 << 20, **stage) as pipeline:
            if rank.number == 0:
                pipeline.send("forward", 2, torch.ones(1))
                pipeline.isend("forward", 2**40, torch.ones(1)).wait()
            else:
                pipeline.recv("forward", 2**40)
                words = r"\(stage 1, forward microbatch 3\).* 4 \(forward microbatch 2\)"
                with pytest.raises(shm_tensor.Timeout, match=words):
                    pipeline.recv("forward", 3, timeout=0.01)
            rank.meet()
            return columns(pipeline.channels[rank.peer].history(), "stage", "microbatch", "label")

    assert run_ranks(body) == [
        [(0, 2, "forward microbatch 2"), (0, None, "a forward tensor")],
        [(1, None, "a forward tensor"), (1, 3, "forward microbatch 3")],
    ]
