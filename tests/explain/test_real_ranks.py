"""Each finding, from the records that real processes write."""

import time
from pathlib import Path

import pytest
import torch
from explain.made_up import causes, explain
from explain.traces import read_timeline

import shm_tensor
from shm_tensor import PeerLost, Timeout
from support.commands import torchrun
from support.ranks import die, eventually, run_ranks

GIVE_UP = 0.5


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_TRACE_DIR", str(tmp_path))
    return tmp_path


def join_pipeline(rank, *, ring=False):
    neighbours = (rank.number - 1, rank.number + 1)
    ends = [n % rank.world if ring or 0 <= n < rank.world else None for n in neighbours]
    options = {"store": rank.store, "rank": rank.number, "timeout": 30, "pool_bytes": 1 << 20}
    pipeline = shm_tensor.pipeline.connect(*ends, **options)
    rank.meet("connected")
    return pipeline


def await_records(folder, count):
    assert eventually(lambda: len(list(folder.glob("rank-*.json"))) == count)


def load_batch(rank):
    rank.hear("end")


@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_a_cycle_after_one_rank_has_timed_out_and_the_others_have_lost_it(folder, transport):
    def body(rank):
        before, after = (rank.number - 1) % 3, (rank.number + 1) % 3
        with rank.connect(before) as source, rank.connect(after) as destination:
            source.wait_connected()
            destination.wait_connected()
            rank.meet("connected")
            with pytest.raises(PeerLost if rank.number else Timeout):
                source.recv(rank.number, timeout=30 if rank.number else 2 * GIVE_UP)
        shm_tensor.dump()
        rank.meet()

    run_ranks(body, 3, transport=transport)
    report = explain(folder)
    assert causes(report) == [("cycle", [0, 2, 1])]
    assert [(wait["tag"], wait["state"]) for wait in report["findings"][0]["waits"]] == [
        (0, "timeout"),
        (2, "peer_lost"),
        (1, "peer_lost"),
    ]


def test_a_mismatch_by_tag(folder):
    def body(rank):
        channel = rank.connect()
        if rank.number == 0:
            channel.send(torch.ones(2), tag=8)
            rank.tell("sent")
        else:
            rank.hear("sent")
            with pytest.raises(Timeout):
                channel.recv(tag=7, timeout=GIVE_UP)
        await_records(folder, 2)
        rank.meet()

    run_ranks(body)
    report = explain(folder)
    assert causes(report) == [("mismatch", [1, 0])]
    for words in ("by tag", "for tag 7 from rank 0", "Rank 0 sent tag 8 to rank 1"):
        assert words in report["text"]


@pytest.mark.parametrize("world", [2, 3])
def test_a_mismatch_by_direction(folder, world):
    def body(rank):
        pipeline = join_pipeline(rank, ring=True)
        if rank.number == 0:
            pipeline.send("backward", 3, torch.ones(2))
        elif rank.number == 1:
            with pytest.raises(Timeout):
                pipeline.recv("forward", 3, timeout=GIVE_UP)
        await_records(folder, world)
        rank.meet()

    run_ranks(body, world)
    report = explain(folder)
    assert causes(report) == [("mismatch", [1, 0])]
    assert "by direction" in report["text"] and "for forward microbatch 3" in report["text"]
    assert f"sent backward microbatch 3 to rank {world - 1}" in report["text"]


def test_a_rank_that_was_killed(folder):
    def body(rank):
        with pytest.raises(PeerLost), join_pipeline(rank) as pipeline:
            if rank.number == 2:
                die()
            pipeline.recv("backward" if rank.number < 2 else "forward", 0)
        shm_tensor.dump()

    run_ranks(body, 4, may_die=[2])
    report = explain(folder)
    assert causes(report) == [("died", [2])]
    assert report["text"].startswith("Stage 2 (rank 2) died, and left no record.")
    assert report["findings"][0]["blocked"] == [0]


def test_a_rank_that_never_came(folder):
    def body(rank):
        if rank.number == 0:
            with pytest.raises(Timeout):
                rank.connect(timeout=GIVE_UP)
            await_records(folder, 1)

    run_ranks(body)
    report = explain(folder)
    assert causes(report) == [("no-record", [1])]
    assert "to connect to rank 1 on channel 'default', and timed out" in report["text"]


def test_a_rank_that_waits_for_nobody_is_found_while_the_job_hangs(folder):
    def body(rank):
        if rank.number == 3:  # The user.
            rank.hear("waiting")
            time.sleep(2.5)
            report = explain(folder, "--ask")
            rank.tell("end")
            return report
        rank.world = 3
        pipeline = join_pipeline(rank)
        if rank.number == 0:
            load_batch(rank)
        else:
            rank.tell("waiting")
            pipeline.recv("forward", 0)
        if rank.number < 2:
            pipeline.send("forward", 0, torch.ones(2))
        rank.meet()
        return None

    report = run_ranks(body, 4)[3]
    assert causes(report) == [("not-waiting", [0])]
    assert report["text"].startswith("Stage 0 (rank 0) waits for nobody")
    assert "in load_batch" in report["text"] and "Held up in turn: rank 2." in report["text"]


def test_a_rank_whose_message_comes_after_the_timeout_is_late(folder):
    def body(rank):
        channel = rank.connect()
        if rank.number == 0:
            work = channel.irecv(tag=5)
            with pytest.raises(Timeout):
                work.wait(GIVE_UP)
            rank.tell("timed out")
            assert eventually(work.is_completed)
        else:
            rank.hear("timed out")
            channel.send(torch.ones(2), tag=5)
        shm_tensor.dump()
        rank.meet()

    run_ranks(body)
    report = explain(folder)
    assert causes(report) == [("not-waiting", [1])] and "later, by sending tag 5" in report["text"]


@pytest.mark.parametrize("waiter", ["sender", "receiver"])
def test_a_full_backlog(folder, waiter):
    def body(rank):
        channel = rank.connect(pool_bytes=1 << 20, backlog_bytes=1 << 20)
        if rank.number == 0:
            works = [channel.isend(torch.ones(1 << 20), tag) for tag in [1] * 8 + [2]]
        if (rank.number == 0) == (waiter == "sender"):
            with pytest.raises(Timeout):
                works[-1].wait(1) if waiter == "sender" else channel.recv(2, timeout=1)
        await_records(folder, 2)
        rank.meet()

    run_ranks(body)
    report = explain(folder)
    assert causes(report) == [("backlog", [1, 0])]
    assert "(tag 1). Its limit is 1 MiB beyond the pool." in report["text"]


def test_a_healthy_run_names_its_slowest_stage_and_has_an_arrow_for_each_message(folder):
    microbatches = 8

    def body(rank):
        with join_pipeline(rank) as pipeline:
            for direction, first, last in (("forward", 0, 2), ("backward", 2, 0)):
                for microbatch in range(microbatches):
                    if rank.number != first:
                        pipeline.recv(direction, microbatch)
                    time.sleep(0.04 * (rank.number == 1))
                    if rank.number != last:
                        pipeline.send(direction, microbatch, torch.ones(4, 8))
            rank.meet()
        shm_tensor.dump()

    run_ranks(body, 3)
    report = explain(folder)
    assert report["ok"] and not report["notes"], report["text"]
    assert "The slowest is stage 1 (rank 1), which waits least." in report["text"]
    assert [one["waiting"] > 0.5 for one in report["stages"]] == [True, False, True]
    _, arrows = read_timeline(report)
    assert len(arrows) == 4 * microbatches
    for start, end in arrows:
        assert start["name"].replace("send", "recv") == end["name"]
        assert start["args"]["bytes"] == 128 and f"(rank {start['args']['peer']})" in end["track"]


@pytest.mark.slow
def test_under_torchrun_the_cause_outlasts_the_launchers_clean_up(folder):
    result = torchrun(3, Path(__file__).with_name("stuck_job.py"), check=False)
    assert result.returncode != 0 and "Timeout" in result.stderr
    report = explain(folder)
    assert causes(report) == [("not-waiting", [1])], report["text"]
    assert "stuck_job.py" in report["text"] and "in load_batch" in report["text"]
    assert "for forward microbatch 2 from stage 1 (rank 1), and timed out" in report["text"]
