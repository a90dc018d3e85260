"""When the records are written into SHM_TENSOR_TRACE_DIR, and that it never harms the job."""

import ctypes
import json
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.commands import torchrun
from support.ranks import both_ends, die, eventually, run_ranks


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / 'new "folder" é' / "records"
    monkeypatch.setenv("SHM_TENSOR_TRACE_DIR", str(path))
    return path


def read(folder, rank):
    files = list(folder.glob(f"rank-{rank}.*.json"))
    return json.loads(files[0].read_bytes()) if files else None


def rows(dump, part):
    cells = (row for channel in dump["channels"] for row in channel[part])
    return [dict(zip(dump["columns"], row, strict=True)) for row in cells]


def test_a_timeout_is_on_disk_when_it_is_raised_and_the_whole_ring_follows(folder, on_ranks):
    def body(rank):
        rank.init_process_group()
        ring = ((rank.number - 1) % 5, (rank.number + 1) % 5)
        with shm_tensor.pipeline.connect(*ring, pool_bytes=1 << 20, **rank.defaults) as pipeline:
            rank.meet()
            if rank.number == 0:
                with pytest.raises(shm_tensor.Timeout):
                    pipeline.recv("backward", 4, timeout=0.05)
                dump = read(folder, 0)
                assert (dump["version"], dump["reason"], dump["world_size"]) == (1, "timeout", 5)
                (row,) = rows(dump, "history")
                assert (row["state"], row["label"]) == ("timeout", "backward microbatch 4")
                assert eventually(lambda: all(read(folder, other) for other in range(5)))
                # The request must not go round and round.
                time.sleep(0.5)
                written = [read(folder, other)["written"] for other in range(5)]
                time.sleep(0.5)
                assert [read(folder, other)["written"] for other in range(5)] == written
                assert {read(folder, other)["reason"] for other in range(1, 5)} == {"neighbour"}
            rank.meet("end")

    on_ranks(body, 5)


def test_a_lost_peer_is_written_though_nobody_waits_for_it(folder, on_ranks):
    def body(rank):
        with rank.connect():
            rank.meet()
            if rank.number == 1:
                die()
            assert eventually(lambda: read(folder, 0))

    on_ranks(body, may_die=[1])
    dump = read(folder, 0)
    assert (dump["reason"], dump["channels"][0]["peer_state"]) == ("peer_lost", "died")


@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_rank_that_is_stuck_elsewhere_answers_a_request(folder, holds_gil):
    def stuck_in_here():
        (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).pause()

    def body(rank):
        with rank.connect() as channel:
            if rank.number == 1:
                channel.irecv(tag=6)
                rank.tell("pid", os.getpid())
                stuck_in_here()
            pid = int(rank.hear("pid"))

            def has_answered():
                (folder / "request").touch()
                time.sleep(0.2)
                stack = (read(folder, 1) or {"stack": [""]})["stack"]
                return stack is None if holds_gil else stack and "stuck_in_here" in stack[-1]

            assert eventually(lambda: (folder / "request").exists())
            assert eventually(has_answered)
            os.kill(pid, 9)

    run_ranks(body, may_die=[1])
    assert [row["tag"] for row in rows(read(folder, 1), "pending")] == [6]


def test_a_peer_that_never_connected_is_asked_through_the_folder(folder):
    def body(rank):
        rank.init_process_group("shm_tensor")
        work = dist.irecv(torch.ones(1), (rank.number + 1) % 3, tag=rank.number)
        assert eventually(lambda: (folder / "request").exists())
        time.sleep(0.1)
        rank.meet()
        if rank.number == 0:
            with pytest.raises(shm_tensor.Timeout):
                work.wait(dist.constants.default_pg_timeout / 100_000)
            assert eventually(lambda: all(read(folder, other) for other in range(3)))
        rank.meet("end")

    run_ranks(body, 3)
    assert [row["tag"] for row in rows(read(folder, 2), "pending")] == [2]


def test_dump_returns_the_file_which_holds_no_values(folder):
    def body(rank):
        with rank.connect(name='a "name"\n\udc80') as channel:
            channel.send(torch.full((4,), 0x5EC12E75EC12E7), 3)
            assert eventually(channel.pending)
            text = shm_tensor.dump().read_bytes()
            rank.meet()
        return text

    for text in run_ranks(body):
        assert json.loads(text)["channels"][0]["name"] == 'a "name"\n\udc80'
        assert [row["shape"] for row in rows(json.loads(text), "pending")] == [[4]]
        assert str(0x5EC12E75EC12E7).encode() not in text


def test_a_file_lists_what_is_waited_for_before_thousands_of_others(folder):
    def body(_):
        _, channel = both_ends()
        works = [channel.irecv(tag) for tag in range(3000)]
        with pytest.raises(shm_tensor.Timeout):
            works[2500].wait(0)
        assert len(channel.pending()) == 3000
        return read(folder, 1)

    (dump,) = run_ranks(body, 1)
    assert dump["channels"][0]["pending_omitted"] == 2000
    assert rows(dump, "pending")[0]["tag"] == 2500


def test_a_program_that_polls_by_timeouts_does_not_write_for_each(folder):
    def body(_):
        _sender, receiver = both_ends()
        began, written = time.monotonic(), set()
        for _ in range(300):
            with pytest.raises(shm_tensor.Timeout):
                receiver.recv(timeout=0)
            written.add(read(folder, 1)["written"])
        assert len(written) <= 2 + 12 * (time.monotonic() - began)
        assert eventually(lambda: len(rows(read(folder, 1), "history")) == 256)

    run_ranks(body, 1)


def test_a_file_system_that_hangs_holds_up_no_call(folder):
    def body(_):
        folder.mkdir(parents=True)
        # Opening a FIFO for writing waits for a reader.
        os.mkfifo(folder / f"rank-0.{socket.gethostname()}.{os.getpid()}.json.tmp")
        sender, receiver = both_ends()
        for _ in range(200):  # Far past the test's deadline, if each waited its second.
            with pytest.raises(shm_tensor.Timeout):
                receiver.recv(timeout=0)
            assert shm_tensor.dump() is None
        sender.send(torch.ones(1))
        assert receiver.recv() == 1

    run_ranks(body, 1, seconds=30)


def test_a_folder_that_cannot_be_written_gets_one_line(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHM_TENSOR_TRACE_DIR", str(tmp_path / "file"))

    def body(_):
        _ends = both_ends()
        return shm_tensor.dump(), shm_tensor.dump()

    assert run_ranks(body, 1) == [(None, None)]
    (line,) = capfd.readouterr().err.splitlines()
    assert "Not a directory" in line and "SHM_TENSOR_TRACE_DIR" in line


def test_a_working_folder_that_is_gone_does_not_fail_connect(tmp_path, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_TRACE_DIR", "relative")

    def body(_):
        os.chdir(tmp_path)
        tmp_path.rmdir()
        return len(both_ends()), shm_tensor.dump()

    assert run_ranks(body, 1) == [(2, None)]


def test_dump_without_a_folder_names_the_variable(caplog):
    assert shm_tensor.dump() is None
    assert "SHM_TENSOR_TRACE_DIR" in caplog.text


def test_a_healthy_job_writes_its_closed_channels_at_exit_where_it_started(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, torch, torch.distributed as dist, shm_tensor\n"
        "dist.init_process_group('gloo')\n"
        "for name in 'ab':\n"
        "    with shm_tensor.connect(1 - dist.get_rank(), name=name) as channel:\n"
        "        channel.send(torch.ones(1))\n"
        "        channel.recv()\n"
        "    os.chdir('/')\n"
    )
    torchrun(2, script, cwd=tmp_path, SHM_TENSOR_TRACE_DIR=' "records" ')
    dumps = [read(tmp_path / "records", rank) for rank in range(2)]
    for dump in dumps:
        assert dump["reason"] == "exit" and len(rows(dump, "history")) == 4
    first, second = ([channel["id"] for channel in dump["channels"]] for dump in dumps)
    assert first == second and len(set(first)) == 2
