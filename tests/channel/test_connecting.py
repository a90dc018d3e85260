import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from shm_tensor._connect import gloo_relay
from shm_tensor._native.extension import _C
from support.ranks import run_ranks


def greet(channel, value):
    work = channel.isend(torch.tensor(value))
    answer = channel.recv().item()
    work.wait()
    return answer


def test_the_default_process_group_is_used_and_auto_says_what_it_chose():
    def body(rank):
        rank.init_process_group()
        with pytest.raises(ValueError, match="no rank 2 in a world of 2"):
            shm_tensor.connect(2)
        with shm_tensor.connect(rank.peer) as channel:
            assert channel.transport == "shm" and channel.transport.cuda is None
            assert set(channel.transport.reasons) == {"rdma", "distributed"}
            assert not torch.cuda.is_initialized()
            return greet(channel, rank.number)

    assert run_ranks(body) == [1, 0]


def join_tcp_store(rank):
    if rank.number == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rank.tell("port", server.port)
        return server
    return dist.TCPStore("127.0.0.1", int(rank.hear("port")), timeout=timedelta(seconds=30))


@pytest.mark.parametrize("steps", [(1, -1), (-1, 1)])
def test_a_ring_connects_in_any_order_even_if_ranks_then_wait_on_the_store(on_ranks, steps):
    def body(rank):
        files, rank.store = rank.store, dist.PrefixStore("job", server := join_tcp_store(rank))
        peers = [(rank.number + step) % rank.world for step in steps]
        with rank.connect(peers[0]) as first:
            early = [first.isend(torch.tensor(rank.number)), first.irecv()]
            with rank.connect(peers[1]) as second:
                rank.meet("connected")
                answers = [greet(second, rank.number), early[1].wait().item()]
                early[0].wait()
        rank.store = files
        rank.meet("done")
        return server and answers == peers[::-1]

    assert all(on_ranks(body, world=5))


def test_two_names_may_be_opened_in_opposite_orders(on_ranks):
    def body(rank):
        names = ["a/b", "é \udcff"][:: 1 - 2 * rank.number]
        channels = {name: rank.connect(name=name) for name in names}
        return [greet(channels[name], len(name) + rank.number) for name in ["a/b", "é \udcff"]]

    assert on_ranks(body) == [[4, 4], [3, 3]]


def test_reconnecting_under_one_name_works_even_after_a_timeout(on_ranks):
    def body(rank):
        if rank.number == 0:
            with pytest.raises(shm_tensor.Timeout, match=r"rank 1 has not called connect\(0"):
                rank.connect(timeout=0.2)
        rank.meet()
        for i in range(5):
            time.sleep(0.7 if i == 2 and rank.number else 0)
            with rank.connect() as channel:
                assert greet(channel, i) == i

    on_ranks(body)


def test_two_jobs_on_one_host_and_one_store_do_not_mix():
    def body(rank):
        job, number = divmod(rank.number, 2)
        store = dist.PrefixStore(f"job{job}", rank.store)
        with shm_tensor.connect(1 - number, store=store, rank=number, pool_bytes=1e6) as channel:
            return greet(channel, rank.number)

    assert run_ranks(body, world=4) == [1, 0, 3, 2]


def test_the_ranks_may_differ_in_pool_size_and_one_may_name_the_transport(on_ranks):
    def body(rank):
        mine = {"transport": "auto", "pool_bytes": 1} if rank.number else {}
        with rank.connect(**mine) as channel:
            assert channel.transport == rank.defaults["transport"]
            work = channel.isend(torch.ones(100_000))
            assert channel.recv().sum() == 100_000
            work.wait()

    on_ranks(body)


def test_ranks_that_name_different_transports_are_both_told():
    def body(rank):
        with pytest.raises(ValueError, match="Pass the same on both"):
            rank.connect(transport=["shm", "distributed"][rank.number])

    run_ranks(body)


def test_a_named_transport_never_falls_back():
    def body(rank):
        os.environ["NCCL_IB_DISABLE"] = "1"
        with pytest.raises(shm_tensor.ShmTensorError, match=r"rdma: .*never falls back"):
            rank.connect(transport="rdma")

    run_ranks(body)


def test_another_protocol_version_is_refused_on_both_sides():
    def body(rank):
        _C.PROTOCOL_VERSION += rank.number
        with pytest.raises(shm_tensor.ShmTensorError, match="Install the same shm-tensor"):
            rank.connect(timeout=10)

    run_ranks(body)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_shared_memory_and_both_ranks_fall_back_alike():
    def body(rank):
        os.environ["NCCL_IB_DISABLE"] = "1"
        os.setuid(65534 * rank.number)
        with rank.connect() as channel:
            assert greet(channel, rank.number) == rank.peer
            return str(channel.transport), channel.transport.reasons

    first, second = run_ranks(body)
    assert first == second
    assert first[0] == "distributed" and "another user" in first[1]["shm"]


@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_connecting_again_leaves_nothing_more_in_the_store(transport):
    def body(rank):
        store, counts = join_tcp_store(rank), []
        for turn in range(3):
            options = {"transport": transport, "pool_bytes": 4096}
            shm_tensor.connect(rank.peer, store=store, rank=rank.number, **options).close()
            rank.meet(f"closed {turn}")
            counts.append(store.num_keys())
            rank.meet(f"counted {turn}")
        return len(set(counts))

    assert run_ranks(body) == [1, 1]


def test_the_fallback_refuses_a_gloo_peer_that_lacks_the_secret():
    def body(rank):
        if rank.number == 1:
            wrap = gloo_relay._as_tensor
            gloo_relay._as_tensor = lambda data: wrap(bytearray(len(data)) if any(data) else data)
        try:
            rank.connect(transport="distributed")
        except shm_tensor.ShmTensorError as error:
            return str(error)
        return "connected"

    assert "not from the peer" in run_ranks(body)[0]
