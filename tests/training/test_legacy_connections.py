"""How MegatronApp's two modules connect, choose a transport, lose a neighbour and shut down."""

import os
import socket
import time

import pytest
import shm_tensor_new_rdma as plain
import torch
import torch.distributed as dist

import shm_tensor
from support.megatron_app import Caller, both, run_iteration
from support.ranks import KILLED, die, run_ranks
from support.tensors import assert_identical, noise


@both
def test_the_variables_choose_the_pool_and_the_transport(module, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_POOL_BYTES", "64KiB")
    monkeypatch.setenv("SHM_TENSOR_TRANSPORT", "distributed")

    def body(rank):
        caller = Caller(module, rank, numel=4)
        (channel,) = shm_tensor.channels()
        with pytest.raises(ValueError, match="pool of 65536 bytes"):
            channel.empty(1 << 20)
        run_iteration(caller, 0, forward_only=False)
        rank.meet()
        return str(channel.transport)

    assert run_ranks(body) == ["distributed"] * 2


@both
def test_polling_ends_when_the_neighbour_dies(module):
    def body(rank):
        caller = Caller(module, rank)
        rank.meet()
        if caller.first:
            die()
        with pytest.raises(shm_tensor.PeerLost, match="rank 0 is gone"):
            caller.wait_for(0)

    assert run_ranks(body, may_die=[0]) == [KILLED, None]


@both
def test_a_late_neighbour_a_restart_and_a_swept_dev_shm_do_no_harm(module):
    def body(rank):
        rank.init_process_group()
        files = set(os.listdir("/dev/shm"))
        for attempt in range(2):
            time.sleep(0.3 * (rank.number == attempt))
            caller = Caller(module, rank, numel=4)
            # The caller deletes these, and anybody could have read or collided with them.
            made = set(os.listdir("/dev/shm")) - files
            assert not [name for name in made if name.startswith(("forward_", "backward_"))]
            run_iteration(caller, attempt, forward_only=False)
            caller.shut_down()

    run_ranks(body)


@both
def test_shutdown_delivers_what_is_still_queued_for_a_slow_receiver(module, monkeypatch):
    # With no backlog, what does not fit the pool leaves only as the receiver asks for it.
    monkeypatch.setenv("SHM_TENSOR_POOL_BYTES", "1MiB")
    monkeypatch.setenv("SHM_TENSOR_BACKLOG_BYTES", "0")

    def body(rank):
        caller = Caller(module, rank, numel=100_000, microbatches=40)
        tensors = [noise(100_000, seed=k, dtype=torch.float32) for k in range(40)]
        if caller.first:
            for k, tensor in enumerate(tensors):
                module.put_forward_tensor(k, tensor)
            (channel,) = shm_tensor.channels()
            assert channel.stats()["messages_sent"] < 40
            rank.tell("shutting down")
            caller.shut_down()
            assert not shm_tensor.channels()
            return
        rank.hear("shutting down")
        for k, tensor in enumerate(tensors):
            assert_identical(caller.wait_for(k), tensor)

    run_ranks(body, seconds=30)


@both
def test_a_second_job_on_the_host_does_not_collide(module):
    def body(rank):
        job, rank.number = divmod(rank.number, 2)
        rank.world, rank.store = 2, dist.PrefixStore(f"job {job}", rank.store)
        caller = Caller(module, rank, numel=4)
        run_iteration(caller, job, forward_only=False)
        caller.shut_down()

    run_ranks(body, 4)


@both
def test_the_listener_does_not_accept_just_anyone(module):
    def body(rank):
        strangers, listener = [], shm_tensor._C.Listener

        def listen_and_intrude(name, is_ip):
            opened = listener(name, is_ip)
            strangers.append(socket.socket(socket.AF_UNIX))
            strangers[-1].connect("\0" + name)
            strangers[-1].sendall(b"SHMT\1\0\0\0" + bytes(32))
            return opened

        shm_tensor._C.Listener = listen_and_intrude
        caller = Caller(module, rank, numel=4)
        run_iteration(caller, 0, forward_only=False)
        caller.shut_down()
        return strangers[0].recv(1) if caller.first else None

    assert run_ranks(body)[0] == b""


def test_node_ips_is_the_address_that_the_fallback_transport_uses():
    def body(rank):
        rank.init_process_group()
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"  # Fatal, unless node_ips takes its place.
        os.environ["SHM_TENSOR_TRANSPORT"] = "distributed"
        caller = Caller(plain, rank, numel=4, node_ips=["127.0.0.1", "127.0.0.2"])
        run_iteration(caller, 0, forward_only=False)
        caller.shut_down()

    run_ranks(body)
