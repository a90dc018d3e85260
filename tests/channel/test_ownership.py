"""Whose a tensor's memory is, across forks, moves, dropped Works and closes."""

import contextlib
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import shm_tensor
from support.ranks import both_ends, die, eventually, memory_mib, run_ranks
from support.tensors import MIB, assert_identical, noise


@pytest.fixture(params=["shm", "distributed"])
def in_one_process(request):
    """Runs `body(sender, receiver)` in a fork, where a crash fails only this test."""

    def run(body, **options):
        return run_ranks(lambda _: body(*both_ends(transport=request.param, **options)), 1)[0]

    return run


def fork(child):
    """Returns a function that lets the child run, and gives whether it returned a true value."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(reader, 1)
            os._exit(not child())
        finally:
            os._exit(2)
    return lambda: os.write(writer, b"x") and os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("size", [4, 4096, 300_001])
@pytest.mark.parametrize("origin", ["recv", "empty"])
def test_a_forked_child_has_its_own_copy_of_a_tensor_in_the_pool(in_one_process, origin, size):
    def body(sender, receiver):
        if origin == "recv":
            sender.send(noise(size))
        held = [receiver.recv() if origin == "recv" else sender.empty(size, torch.uint8)]
        held[0].copy_(noise(size))
        reads = fork(lambda: torch.equal(held[0], noise(size)))
        assert fork(lambda: not held[0].zero_().any())()
        assert_identical(held[0], noise(size))
        held.pop().zero_()
        for seed in range(1, 9):
            sender.send(noise(size, seed=seed))
            assert_identical(receiver.recv(), noise(size, seed=seed))
        assert reads()

    in_one_process(body)


def test_a_forked_childs_tensor_outlives_the_parents_channel(in_one_process):
    def body(sender, receiver):
        sender.send(noise(100_000))
        held = [receiver.recv()]
        reads = fork(lambda: torch.equal(held[0], noise(100_000)))
        held.clear()
        sender.close()
        receiver.close()
        assert reads()

    in_one_process(body)


@pytest.mark.parametrize("call", ["send", "isend"])
def test_a_tensor_from_the_pool_is_handed_over_and_cannot_be_sent_again(in_one_process, call):
    def body(sender, receiver):
        getattr(sender, call)(tensor := sender.empty(1000).fill_(1))
        assert tensor.numel() == 0 and sender.stats()["copies"] == 0
        tensor.fill_(2)
        with pytest.raises(TypeError, match="handed over"):
            sender.send(tensor)
        assert_identical(receiver.recv(), torch.ones(1000))

    in_one_process(body)


ALIASES = {
    "view": lambda t: t[:500],
    "numpy": lambda t: torch.from_numpy(t.numpy()),
    "dlpack": torch.from_dlpack,
    "detached": lambda t: t.detach(),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_a_tensor_from_the_pool_that_has_an_alias_is_copied(in_one_process, alias):
    def body(sender, receiver):
        tensor = sender.empty(1000).fill_(1)
        other = ALIASES[alias](tensor)
        sender.send(tensor)
        got = receiver.recv()
        other.fill_(2)
        assert got.max() == 1 and got.fill_(3).any() and tensor[0] == 2

    in_one_process(body)


def test_a_tensor_from_the_pool_is_kept_if_its_send_times_out():
    def body(_):
        sender, receiver = both_ends(backlog_bytes=0, timeout=1)
        sender.isend(torch.ones(4 * MIB))
        with pytest.raises(shm_tensor.Timeout):
            sender.send(tensor := sender.empty(1000).fill_(5))
        receiver.recv()
        sender.send(tensor)
        assert receiver.recv().tolist() == [5] * 1000

    run_ranks(body, 1)


MOVES = {
    "shared": lambda t: t.share_memory_(),
    "freed": lambda t: t.untyped_storage().resize_(0),
    "grown": lambda t: t.resize_(2 * t.numel()),
    "replaced": lambda t: t.set_(torch.empty(0, dtype=t.dtype)),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_pending_send_delivers_the_bytes_that_it_was_given(in_one_process, move):
    def body(sender, receiver):
        work = sender.isend(tensor := noise(40 * MIB))
        assert not work.is_completed()
        MOVES[move](tensor)
        assert_identical(receiver.recv(), noise(40 * MIB))
        work.wait()

    in_one_process(body, backlog_bytes=0)


@pytest.mark.slow
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_pending_receive_fills_the_storage_where_it_now_is(in_one_process, move, strided):
    def body(sender, receiver):
        whole = torch.zeros(2, 20 * MIB, dtype=torch.uint8)
        alias, sent = whole.detach(), noise(2, 20 * MIB)
        work = receiver.irecv(out=whole.t() if strided else whole)
        MOVES[move](whole)
        sender.send(sent.t() if strided else sent)
        if move == "freed":
            with pytest.raises(shm_tensor.ShmTensorError, match="shrank"):
                work.wait()
        else:
            work.wait()
            assert_identical(alias, sent)

    in_one_process(body)


def test_a_storage_is_as_it_was_once_the_operation_is_done(in_one_process):
    def body(sender, receiver):
        tensor, before = torch.ones(16 * MIB), memory_mib("RssAnon")
        sender.isend(tensor).wait()
        receiver.recv(out=tensor)
        tensor.untyped_storage().resize_(0)
        assert memory_mib("RssAnon") < before - 32

    in_one_process(body)


@pytest.mark.parametrize("call", ["recv", "irecv"])
def test_autograd_notices_a_receive_into_a_tensor_that_it_saved(in_one_process, call):
    def body(sender, receiver):
        weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
        loss = (weight * saved).sum()
        sender.send(torch.full((3,), 5.0))
        receiver.recv(out=saved) if call == "recv" else receiver.irecv(out=saved).wait()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    in_one_process(body)


@pytest.mark.parametrize("strided", [False, True])
def test_a_dropped_receive_fills_its_tensor_with_no_further_call(in_one_process, strided):
    def body(sender, receiver):
        out = torch.zeros(3, 2).t() if strided else torch.zeros(2, 3)
        receiver.irecv(out=out)
        receiver.irecv()
        for value in (1.0, 2.0, 3.0):
            sender.send(torch.full((2, 3), value))
        assert eventually(lambda: out.min() == 1)
        assert receiver.recv().min() == 3

    in_one_process(body)


def test_a_dropped_send_lets_go_of_its_tensor_with_no_further_call(in_one_process):
    def body(sender, receiver):
        tensor = torch.ones(5 * MIB)
        storage = weakref.ref(tensor.untyped_storage())
        sender.isend(tensor)
        del tensor
        assert storage() is not None
        assert receiver.recv().min() == 1
        assert eventually(lambda: storage() is None)

    in_one_process(body, backlog_bytes=0)


def test_threads_close_at_once_and_the_pending_send_arrives(in_one_process):
    def body(sender, receiver):
        sender.isend(noise(16 * MIB))
        with ThreadPoolExecutor() as threads:
            closers = [threads.submit(sender.close) for _ in range(3)]
            time.sleep(1.5)  # Longer than a closing end waits for its peer's goodbye.
            assert not any(closer.done() for closer in closers)
            assert_identical(receiver.recv(), noise(16 * MIB))
            assert [closer.result() for closer in closers] == [None] * 3

    in_one_process(body, backlog_bytes=0)


def pools():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:shm_tensor")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_a_close_in_mid_message_frees_the_pool(transport):
    def body(_):
        tensor = torch.ones(12 * MIB)
        for attempt in range(12):
            sender, receiver = both_ends(transport=transport, pool_bytes=64 * MIB)
            receiver.irecv()
            (sending := threading.Thread(target=sender.isend, args=[tensor])).start()
            time.sleep(0.002 * attempt)
            receiver.close()
            sending.join()
            with contextlib.suppress(shm_tensor.PeerLost):
                sender.close()
            del sender, receiver, sending
            assert eventually(lambda: pools() == 0)

    run_ranks(body, 1)


def test_a_small_tensor_that_is_kept_does_not_keep_the_pool(in_one_process):
    def body(sender, receiver):
        sender.send(torch.tensor(7))
        kept = receiver.recv()
        assert memory_mib("RssShmem") > 64
        sender.close()
        receiver.close()
        assert eventually(lambda: memory_mib("RssShmem") < 4) and kept == 7

    in_one_process(body, pool_bytes=64 * MIB)


def test_a_tensor_that_is_kept_does_not_keep_a_killed_peers_pool():
    def body(rank):
        channel = rank.connect(pool_bytes=64 * MIB)
        if rank.number == 1:
            channel.send(noise(10_000))
            die()
        kept = channel.recv()
        with pytest.raises(shm_tensor.PeerLost):
            channel.recv()
        channel.close()
        assert memory_mib("RssShmem") < 4
        assert_identical(kept, noise(10_000))

    run_ranks(body, may_die=[1])


@pytest.mark.slow
def test_a_timeout_behind_a_full_backlog_names_the_backlog(in_one_process):
    def body(sender, receiver):
        for _ in range(6):
            works = [sender.isend(torch.ones(4 * MIB), tag) for tag in range(3)]
            works[0].wait()
            with pytest.raises(shm_tensor.Timeout, match="backlog"):
                works[2].wait(0.5)
            for tag in range(3):
                receiver.recv(tag)

    in_one_process(body, pool_bytes=4096, backlog_bytes=20 * MIB)
