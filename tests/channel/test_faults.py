"""Real processes that die, stop, fork, exit and run short of things."""

import ctypes
import fcntl
import gc
import mmap
import os
import random
import resource
import signal
import statistics
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shm_tensor
from shm_tensor._connect import gloo_relay
from support.cgroups import memory_limit
from support.commands import python
from support.ranks import KILLED, die, run_ranks
from support.tensors import MIB, assert_identical, noise

KILL_ROUNDS = int(os.environ.get("TEST_KILL_ROUNDS", "18"))
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def message(index):
    return noise([100, 70_000, 5 * MIB][index % 3], seed=index)


def fork_a_child_that_lives_on():
    if os.fork() == 0:
        time.sleep(60)
        os._exit(0)


def kill_round(on_ranks, seed):
    choose = random.Random(seed)
    phase = ["connect", "send", "receive"][seed % 3]
    victim, forks, delay = choose.randrange(2), choose.random() < 0.5, choose.random() * 0.03
    shared = memoryview(mmap.mmap(-1, 16)).cast("d")  # When it died, and how many it had sent.

    def strike(rank):
        # Before its greeting is in the store, a dead peer cannot be told from a late one.
        while not greeted.is_set():
            time.sleep(0.0005)
        time.sleep(delay)
        if forks:
            fork_a_child_that_lives_on()
        # Die between two writes to the store: a FileStore never answers after half a record.
        fcntl.flock(os.open(rank.store.path, os.O_RDONLY), fcntl.LOCK_EX)
        shared[0] = time.monotonic()
        die()

    greeted = threading.Event()

    def be_victim(rank):
        rank.meet()
        threading.Thread(target=strike, args=(rank,)).start()
        if phase == "connect":
            rendezvous = shm_tensor._connect.rendezvous.Rendezvous
            put = rendezvous.put
            rendezvous.put = lambda *args: (put(*args), greeted.set())
        channel = rank.connect()
        greeted.set()
        for index in range(10**6):
            if phase == "receive":
                channel.recv()
            else:
                channel.send(message(index))
                shared[1] = index + 1

    def survive(rank):
        rank.meet()
        count = 0
        with pytest.raises(shm_tensor.PeerLost):
            channel = rank.connect()
            for count in range(10**6):
                if phase == "receive":
                    channel.send(message(count))
                else:
                    assert_identical(channel.recv(), message(count))
        assert phase == "receive" or shared[1] <= count <= shared[1] + 1
        return time.monotonic() - shared[0]

    results = on_ranks(
        lambda rank: (be_victim if rank.number == victim else survive)(rank), may_die=[victim]
    )
    assert results[victim] == KILLED
    return results[1 - victim]


@pytest.mark.timeout(60 + 10 * KILL_ROUNDS)
def test_a_killed_peer_is_lost_and_only_its_whole_messages_arrive(on_ranks):
    delays = [kill_round(on_ranks, seed) for seed in range(KILL_ROUNDS)]
    print(f"slowest of {KILL_ROUNDS} rounds: PeerLost {max(delays):.2f} s after the kill")
    # A missed death waits for the channel's timeout. A busy machine moves only the slowest.
    assert max(delays) < 10 and statistics.median(delays) < 0.5
    # Each of the three phases alone too, since the other two would hide a slow one.
    assert max(statistics.median(delays[phase::3]) for phase in range(min(KILL_ROUNDS, 3))) < 2


def test_a_peer_that_dies_as_gloo_connects_is_lost_though_its_child_keeps_gloos_socket():
    def body(rank):
        def connect_and_die(*arguments):
            group = connect(*arguments)
            time.sleep(0.3)  # Until the survivor waits for the test message.
            fork_a_child_that_lives_on()
            return group, die()

        if rank.number == 1:
            connect, gloo_relay._gloo_pair = gloo_relay._gloo_pair, connect_and_die
        with pytest.raises(shm_tensor.PeerLost):
            rank.connect(transport="distributed", timeout=600)

    assert run_ranks(body, seconds=30, may_die=[1]) == [None, KILLED]


def test_a_restarted_peer_can_connect_again(on_ranks):
    def body(rank):
        if rank.number == 2:
            rank.hear("lost")
            rank.number = 1
            return rank.connect().recv().item()
        rank.world = 2
        rank.meet()
        if rank.number == 1:
            threading.Timer(0.2, die).start()
            threading.Timer(0.1, rank.tell, ["dying"]).start()
            rank.connect()
        rank.hear("dying")
        time.sleep(1)
        with pytest.raises(shm_tensor.PeerLost, match="ended during connect"):
            rank.connect()
        rank.tell("lost")
        with rank.connect() as channel:
            return channel.send(torch.tensor(5))

    assert on_ranks(body, world=3, may_die=[1]) == [None, KILLED, 5]


@pytest.mark.slow
@pytest.mark.parametrize("across_hosts", [False, True])
def test_a_job_that_restarts_on_the_same_store_ignores_what_its_killed_ranks_left(
    tmp_path, across_hosts
):
    def ring(rank, first_life):
        rank.store = dist.FileStore(str(tmp_path / "lasting store"), -1)
        if across_hosts:
            shm_tensor._connect.rendezvous._network_id = lambda: str(rank.number)
        after, before = (rank.number + 1) % 3, (rank.number - 1) % 3
        if first_life:
            threading.Timer(0.5, die).start()
            rank.connect(before)
            time.sleep(30)
        time.sleep(rank.number)
        with rank.connect(after) as forward, rank.connect(before) as backward:
            forward.isend(torch.tensor(rank.number))
            return backward.recv().item()

    run_ranks(lambda rank: ring(rank, True), 3, may_die=[0, 1, 2])
    time.sleep(0.05)  # A process's start is known only to a tick.
    assert run_ranks(lambda rank: ring(rank, False), 3) == [2, 0, 1]


def test_a_stopped_peer_gives_timeouts_and_the_channel_carries_on(on_ranks):
    def body(rank):
        with rank.connect() as channel:
            if rank.number == 1:
                channel.send(torch.tensor(os.getpid()))
                return channel.send(channel.recv())
            pid = channel.recv().item()
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.1)
            work = channel.isend(noise(20 * MIB))
            with pytest.raises(shm_tensor.Timeout, match="stopped"):
                work.wait(0.3)
            with pytest.raises(shm_tensor.Timeout):
                channel.recv(timeout=0.3)
            os.kill(pid, signal.SIGCONT)
            return assert_identical(channel.recv(), noise(20 * MIB))

    on_ranks(body)


def seconds_to_interrupt(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []
    threading.Timer(
        0.15, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))
    ).start()
    with pytest.raises(KeyboardInterrupt):
        wait()
    return time.monotonic() - sent[0]


def test_ctrl_c_ends_every_kind_of_wait(on_ranks):
    def body(rank):
        channel = rank.connect(backlog_bytes=0)
        if rank.number == 1:
            rank.hear("interrupted")
            assert channel.recv() == 1
            rank.tell("received")
            return rank.hear("closed")
        large = noise(20 * MIB)
        waits = [lambda: rank.connect(name="nobody"), channel.recv, channel.irecv(1).wait]
        delays = [seconds_to_interrupt(wait) for wait in [*waits, lambda: channel.send(large)]]
        channel.isend(torch.tensor(1))  # The interrupted send is not delivered before it.
        rank.tell("interrupted")
        rank.hear("received")
        delays += [
            seconds_to_interrupt(wait) for wait in (channel.isend(large).wait, channel.close)
        ]
        rank.tell("closed")
        return delays

    delays = on_ranks(body)[0]
    print(f"slowest: {max(delays):.3f} s after Ctrl-C")
    # Each kind of wait runs once, so only the first bound can show that one of them is slow.
    assert max(delays) < 2 and statistics.median(delays) < 0.25


def test_a_forked_child_is_refused_and_data_loader_workers_do_no_harm(on_ranks):
    def body(rank):
        with rank.connect() as channel:
            channel.send(noise(1000))
            view, work = channel.recv(), channel.irecv()
            if (child := os.fork()) == 0:
                status = 1
                try:
                    for call in (channel.recv, work.wait, lambda: channel.send(torch.ones(1))):
                        with pytest.raises(shm_tensor.ShmTensorError, match="forked child"):
                            call()
                    view = work = None
                    channel.close()
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
            assert_identical(torch.cat(list(DataLoader(view, 100, num_workers=2))), noise(1000))
            channel.send(noise(1000, seed=1))
            assert_identical(work.wait(), noise(1000, seed=1))
            assert_identical(view, noise(1000))

    on_ranks(body)


EXITING = """
import os, sys, threading, time, torch, torch.distributed as dist, shm_tensor
child = os.fork()
rank = int(child != 0)
options = dict(store=dist.FileStore(sys.argv[1], -1), rank=rank, transport=sys.argv[2])
channel = shm_tensor.connect(1 - rank, pool_bytes=1 << 20, **options)
view = (channel.isend(torch.ones(9), 1), channel.recv(1))
pending = channel.irecv(2, out=torch.empty(5))
threading.Thread(target=lambda: channel.recv(3), daemon=True).start()
if rank == 0:
    channel.isend(torch.ones(5_000_000))
else:
    assert os.waitpid(child, 0)[1] == 0
    print("received", int(channel.recv().sum()))
"""


@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_exiting_with_open_channels_and_pending_work_flushes_and_ends(tmp_path, transport):
    result = python("-c", EXITING, tmp_path / "store", transport, seconds=90)
    assert result.stdout == "received 5000000\n"
    assert "terminate" not in result.stderr and "Fatal" not in result.stderr


def census():
    gc.collect()
    return {
        "fds": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "pools": Path("/proc/self/maps").read_text().count("memfd:shm_tensor"),
    }


def assert_back_to(before):
    for _ in range(40):  # A thread is listed for a moment after its end.
        if census() == before:
            break
        time.sleep(0.05)
    assert census() == before


@pytest.mark.parametrize("ending", ["closed", "dropped", "peer killed", "never connected"])
def test_no_descriptor_thread_or_mapping_is_left(on_ranks, ending):
    def body(rank):
        before = census()
        if ending == "never connected":
            with pytest.raises(shm_tensor.Timeout):
                rank.connect(name=str(rank.number), timeout=0.3).recv()
            return assert_back_to(before)
        channel = rank.connect()
        channel.send(torch.ones(5))
        channel.recv()
        assert census()["pools"] == 2
        assert "/dev/shm/" not in Path("/proc/self/maps").read_text()
        rank.meet()
        if ending == "peer killed" and rank.number == 1:
            die()
        if ending == "peer killed":
            with pytest.raises(shm_tensor.PeerLost):
                channel.recv()
        if ending == "dropped":
            del channel
        else:
            channel.close()
        return assert_back_to(before)

    on_ranks(body, may_die=[1] if ending == "peer killed" else [])


def test_too_few_descriptors_is_a_clear_error_at_every_count():
    def body(rank):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        before, outcomes = census(), []
        for spare in range(1, 12):
            rank.meet(f"round {spare}")
            if rank.number == spare % 2:
                resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
                hoard = []
                with pytest.raises(OSError):
                    while True:
                        hoard.append(os.dup(0))
                for _ in range(spare + 1):  # The store needs one too.
                    os.close(hoard.pop())
            try:
                rank.connect(name=str(spare), timeout=5).close()
                outcomes.append("connected")
            except shm_tensor.ShmTensorError as error:
                outcomes.append(str(error))
            while rank.number == spare % 2 and hoard:
                os.close(hoard.pop())
        assert_back_to(before)
        return [outcome for spare, outcome in enumerate(outcomes, 1) if rank.number == spare % 2]

    outcomes = [outcome for own in run_ranks(body) for outcome in own]
    assert "connected" in outcomes and len(set(outcomes)) > 1
    assert all(outcome == "connected" or "ulimit -n" in outcome for outcome in outcomes), outcomes


def test_a_pool_beyond_the_machines_memory_is_a_clear_error_on_both_ranks():
    def body(rank):
        before = census()
        with pytest.raises(shm_tensor.ShmTensorError, match=r"cannot reserve.*smaller pool_bytes"):
            rank.connect(pool_bytes=(1 << 40) if rank.number else MIB)
        assert_back_to(before)

    run_ranks(body)


@pytest.fixture
def limited_cgroup():
    with memory_limit(300 * MIB) as processes:
        yield processes


def test_a_memory_limit_below_the_pool_is_a_clear_error_and_not_a_kill(on_ranks, limited_cgroup):
    def body(rank):
        limited_cgroup.write_text(str(os.getpid()))
        before = census()
        with pytest.raises(shm_tensor.ShmTensorError, match="the container's memory limit"):
            rank.connect(pool_bytes=200 * MIB)  # Either would fit, but not both.
        assert_back_to(before)
        rank.meet()
        rank.connect().close()

    on_ranks(body)


@needs_root
def test_a_64_mb_dev_shm_does_not_limit_the_pool():
    def body(rank):

        new_mount_namespace = 0x20000
        assert ctypes.CDLL(None).unshare(new_mount_namespace) == 0
        for command in ("--make-rprivate /", "-t tmpfs -o size=64m small /dev/shm"):
            subprocess.run(["mount", *command.split()], check=True, timeout=30)
        with rank.connect(pool_bytes=128 * MIB) as channel:
            channel.send(torch.ones(100 * MIB, dtype=torch.uint8))
            assert channel.recv().min() == 1
            assert os.listdir("/dev/shm") == []

    run_ranks(body)
