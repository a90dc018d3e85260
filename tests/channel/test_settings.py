"""The SHM_TENSOR_* variables, channels() and wait_connected()."""

import logging
import os

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.ranks import both_ends, run_ranks

UNSET = {"timeout": None, "pool_bytes": None}


def pool_holds(channel, size):
    try:
        return channel.empty(size, torch.uint8) is not None
    except ValueError:
        return False


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8192", 8192),
        ("2MiB", 2 << 20),
        (" '1.5 m'\r", 3 << 19),
        ("64kb", 1 << 16),
        ("1e6", 1003520),
    ],
)
def test_a_size_is_read_as_people_type_it(monkeypatch, text, size):
    def body(_):
        channel, _ = both_ends(**UNSET)
        return pool_holds(channel, size), pool_holds(channel, size + 1)

    monkeypatch.setenv("SHM_TENSOR_POOL_BYTES", text)
    assert run_ranks(body, 1) == [(True, False)]


def test_variables_are_defaults_and_an_argument_wins(monkeypatch):
    def body(_):
        channel, _ = both_ends(**UNSET)
        assert channel.transport == "distributed"
        with pytest.raises(shm_tensor.Timeout, match=r"after 2\.5 s"):
            channel.recv()
        channel, _ = both_ends(transport="shm", pool_bytes=1 << 20)
        assert channel.transport == "shm" and pool_holds(channel, 1 << 20)

    for name, text in {"TRANSPORT": "Distributed", "TIMEOUT": "2500ms", "POOL_BYTES": "8k"}.items():
        monkeypatch.setenv(f"SHM_TENSOR_{name}", text)
    run_ranks(body, 1)


@pytest.mark.parametrize(
    "setting",
    [
        "TRANSPORT=tcp",
        "TIMEOUT=soon",
        "TIMEOUT=0",
        "TIMEOUT=1e30",
        "POOL_BYTES=-1",
        "POOL_BYTES=0",
        "POOL_BYTES=9999t",
        "BACKLOG_BYTES=1,5g",
        "VERIFY=maybe",
        "LOG=loud",
    ],
)
def test_a_bad_variable_is_named_by_every_way_in(monkeypatch, setting):
    def body(rank):
        with pytest.raises(ValueError, match=f"^SHM_TENSOR_{name}: "):
            shm_tensor.connect(1, store=dist.HashStore(), rank=0)
        with pytest.raises(ValueError, match=f"^SHM_TENSOR_{name}: "):
            dist.init_process_group("shm_tensor", store=rank.store, rank=0, world_size=1)

    name, _, text = setting.partition("=")
    monkeypatch.setenv(f"SHM_TENSOR_{name}", text)
    run_ranks(body, 1)


@pytest.mark.parametrize(("level", "lines"), [("", 0), ("error", 0), ("warning", 0), ("INFO", 1)])
def test_the_log_says_which_transport_was_chosen(capfd, level, lines):
    def body(_):
        logging.root.handlers.clear()
        os.environ["SHM_TENSOR_LOG"] = level
        both_ends()

    run_ranks(body, 1)
    assert capfd.readouterr().err.count("uses shm") == lines


def test_channels_lists_what_is_open_whoever_opened_it():
    def body(rank):
        rank.init_process_group("shm_tensor")
        assert shm_tensor.channels() == []
        first, second = rank.connect(name="a"), rank.connect(name="b")
        (dist.recv if rank.number else dist.send)(torch.ones(1), rank.peer)
        assert shm_tensor.channels()[:2] == [first, second] and len(shm_tensor.channels()) == 3
        first.close()
        dist.destroy_process_group()
        assert shm_tensor.channels() == [second]

    run_ranks(body)


def test_wait_connected_waits_for_a_handshake_that_connect_left_running():
    def body(rank):
        if rank.number == 2:
            rank.hear("gave up")
            return rank.connect(1).wait_connected()
        if rank.number == 1:
            with rank.connect(2), rank.connect(0):
                return rank.hear("connected")
        channel = rank.connect(1)  # Returns early, since rank 1 waits for rank 2.
        with pytest.raises(shm_tensor.Timeout) as caught:
            channel.wait_connected(0.2)
        assert str(caught.value) == f"{caught.value.cause}. {caught.value.remedy}"
        rank.tell("gave up")
        channel.wait_connected()
        return rank.tell("connected")

    run_ranks(body, 3)
