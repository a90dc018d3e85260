"""The channel's contract, for every transport and device."""

import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shm_tensor
from support.ranks import run_ranks
from support.tensors import MIB, assert_identical, noise

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "qint" not in str(d)}
    - {torch.quint8, torch.quint4x2, torch.quint2x4},
    key=str,
)


def check_transfers(exchange, make, **options):
    """Each tensor goes twice: once to be returned, and once into `out`."""

    def sender(channel):
        for tensor in make():
            channel.send(tensor)
            channel.send(tensor)

    def receiver(channel):
        for tensor in make():
            got = channel.recv()
            assert got.is_contiguous() and not got.requires_grad
            assert_identical(got, tensor)
            out = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            assert channel.recv(out=out) is out
            assert_identical(out, tensor)

    exchange(sender, receiver, **options)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_arrives_bit_for_bit(exchange, device):
    assert len(DTYPES) > 20
    check_transfers(
        exchange,
        lambda: [noise(5, 7, dtype=d, device=device)[:, ::step] for d in DTYPES for step in (1, 2)],
    )


@pytest.mark.parametrize("verify", [False, True])
def test_odd_shapes_and_layouts_arrive_by_value(exchange, device, verify):
    def make():
        cube = noise(6, 8, 10, dtype=torch.int16, device=device)
        waves = torch.arange(9.0, device=device) * (1 + 2j)
        yield from (
            cube[1, 2, 3],
            cube[:0],
            cube[:, :0].permute(2, 1, 0),
            cube[2:],
            cube.flatten()[1:],
        )
        yield from (cube.permute(2, 0, 1), cube[::2, 1::3], cube[:1].expand(4, 8, 10))
        yield from (waves.conj(), waves.conj().imag, cube.reshape([1] * 20 + [480]))
        yield torch.nn.Parameter(torch.ones(3, device=device)) * 2
        yield noise(9 * MIB + 1, device=device)
        yield noise(3000, 3000, device=device).t()

    check_transfers(exchange, make, verify=verify)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=5))
    order = draw(st.permutations(range(len(shape))))
    slices = tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3))) for _ in shape)
    dtype = draw(st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.complex128]))
    return shape, order, slices, dtype


def test_random_layouts_arrive_in_randomly_laid_out_destinations(on_ranks, device):
    def body(rank):
        with ThreadPoolExecutor() as pool:
            other = pool.submit(shm_tensor.connect, 0, store=rank.store, rank=1, **options(rank))
            here = shm_tensor.connect(1, store=rank.store, rank=0, **options(rank))
            there = other.result()

        @settings(
            derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
        )
        @given(layouts())
        def check(layout):
            shape, order, slices, dtype = layout
            tensor = noise(*shape, seed=1, dtype=dtype, device=device).permute(order)[slices]
            whole, expected = (noise(*shape, seed=2, dtype=dtype, device=device) for _ in range(2))
            expected.permute(order)[slices].copy_(tensor)
            here.send(tensor)
            there.recv(out=whole.permute(order)[slices])
            assert_identical(whole, expected)

        check()

    def options(rank):
        return {"pool_bytes": 4096, "verify": True, "timeout": 30, **rank.defaults}

    on_ranks(body, world=1)


@pytest.mark.slow
def test_a_tensor_over_2_gib_arrives():
    def body(rank):
        count = (1 << 28) + 3
        with rank.connect(verify=True, timeout=120) as channel:
            if rank.number == 0:
                return channel.send(torch.arange(count))
            got = channel.recv()
            assert got.shape == (count,)
            for start in range(0, count, MIB):
                assert torch.equal(
                    got[start : start + MIB], torch.arange(start, min(start + MIB, count))
                )
            return None

    run_ranks(body, seconds=240)


def test_order_is_kept_per_tag_and_no_tag_blocks_another(exchange, device):
    tags = [0, 7, numpy.int64(9), 2**63 - 1]

    def sender(channel):
        for i in range(40):  # Ten times the pool.
            channel.send(noise(MIB, seed=i, device=device), tags[i % 4])

    def receiver(channel):
        for first in reversed(range(4)):
            for i in range(first, 40, 4):
                assert_identical(channel.recv(tags[first]), noise(MIB, seed=i, device=device))

    exchange(sender, receiver)


def test_isend_owns_the_storage_and_progresses_without_wait(on_ranks, device):
    def body(rank):
        with rank.connect(backlog_bytes=0) as channel:
            if rank.number == 0:
                tensor = noise(20 * MIB, device=device)
                assert not channel.isend(tensor).is_completed()
                tensor.data = torch.empty(1, dtype=torch.uint8, device=device)
                gc.collect()
                torch.zeros(20 * MIB, dtype=torch.uint8, device=device)
            rank.meet("sent")
            if rank.number == 1:
                assert_identical(channel.recv(), noise(20 * MIB, device=device))
            rank.meet("received")

    on_ranks(body)


def test_the_caller_may_overwrite_after_send_or_wait(exchange, device):
    def sender(channel):
        tensor = torch.zeros(2 * MIB, dtype=torch.int32, device=device)
        for i in range(3):
            channel.send(tensor.fill_(2 * i))
            assert channel.isend(tensor.fill_(2 * i + 1)).wait() is None

    def receiver(channel):
        assert [channel.recv().unique().tolist() for _ in range(6)] == [[i] for i in range(6)]

    exchange(sender, receiver)


def test_irecv_and_try_recv_report_what_has_come(on_ranks, device):
    def body(rank):
        with rank.connect() as channel:
            out = torch.zeros(4, 3, device=device).t()
            works = [channel.irecv(1), channel.irecv(1, out=out)]
            assert isinstance(works[0], shm_tensor.Work)
            assert channel.try_recv(2) is None and not works[0].is_completed()
            rank.meet()
            for tag, value in [(1, 1.0), (1, 2.0), (2, 3.0)]:
                channel.send(torch.full((3, 4), value, device=device), tag)
            while (third := channel.try_recv(2)) is None or not channel.stats()[
                "messages_received"
            ]:
                time.sleep(0.001)
            while not works[1].is_completed():
                time.sleep(0.001)
            assert [out.mean(), works[0].wait().mean(), third.mean()] == [2, 1, 3]
            assert works[0].wait() is works[0].wait() and works[1].wait() is out
            assert channel.try_recv(2) is None
            rank.meet("done")

    on_ranks(body)


def test_out_may_be_a_leaf_and_a_wrong_one_leaves_the_message(exchange, device):
    def receiver(channel):
        with pytest.raises(ValueError, match=r"tag 4.*Float\[3, 2\].*Float\[2, 3\].*still there"):
            channel.recv(4, out=torch.empty(3, 2, device=device))
        with pytest.raises(ValueError, match="Int"):
            channel.irecv(4, out=torch.empty(2, 3, dtype=torch.int32, device=device)).wait()
        leaf = torch.empty(2, 3, requires_grad=True, device=device)
        channel.recv(4, out=leaf).square().sum().backward()
        assert leaf.is_leaf and leaf.grad.tolist() == [[2.0] * 3] * 2

    exchange(lambda channel: channel.send(torch.ones(2, 3, device=device), 4), receiver)


def test_a_timeout_names_both_ranks_and_the_tag_and_leaves_the_channel_usable(exchange):
    def sender(channel):
        channel.send(torch.ones(1), 8)
        channel.send(channel.recv(), 5)
        channel.send(torch.tensor(2), 5)

    def receiver(channel):
        with pytest.raises(TimeoutError, match=r"rank 1, receiving from rank 0 with tag 5.*: 8"):
            channel.recv(5, timeout=0.5)
        work = channel.irecv(5, timeout=timedelta(milliseconds=10))
        with pytest.raises(shm_tensor.Timeout):
            work.wait()
        channel.send(torch.tensor(1))
        assert [work.wait(30), channel.recv(5)] == [1, 2]

    exchange(sender, receiver)


def test_a_pool_tensor_is_never_copied(exchange):
    def sender(channel):
        for i in range(8):
            channel.send(channel.empty((512, 1024), torch.bfloat16).fill_(i))
            channel.recv(1)
        return channel.stats()

    def receiver(channel):
        for i in range(8):
            assert channel.recv().eq(i).all()
            channel.send(channel.empty(0), 1)
        return channel.stats()

    sent, received = exchange(sender, receiver)
    assert sent["bytes_sent"] == received["bytes_received"] == 8 * MIB
    assert sent["messages_sent"] == received["messages_received"] == 8
    assert sent["copies"] == received["copies"] == sent["pool_misses"] == 0
    assert sent["wait_seconds"] > 0


def test_empty_falls_back_while_the_pool_is_full_and_refuses_what_could_never_fit(exchange, device):
    def sender(channel):
        with pytest.raises(ValueError, match="pool_bytes"):
            channel.empty(4 * MIB + 1, torch.uint8, device)
        tensors = [channel.empty(MIB, torch.uint8, device).fill_(i) for i in range(6)]
        assert channel.stats()["pool_misses"] >= 2
        for tensor in tensors:
            channel.send(tensor)

    def receiver(channel):
        assert [channel.recv().unique().item() for _ in range(6)] == list(range(6))

    exchange(sender, receiver)


def test_held_tensors_never_stall_the_sender_and_outlive_the_channel(on_ranks, device):
    def body(rank):
        with rank.connect(backlog_bytes=0) as channel:
            for i in range(30 * rank.peer):
                channel.send(noise(MIB, seed=i, device=device))
            held = [channel.recv() for _ in range(30 * rank.number)]
        del channel
        gc.collect()
        for i, tensor in enumerate(held):
            assert_identical(tensor, noise(MIB, seed=i, device=device))
            assert_identical(tensor.resize_(2 * MIB)[:MIB], noise(MIB, seed=i, device=device))

    on_ranks(body)


@pytest.mark.slow
def test_past_the_backlog_a_send_times_out_says_why_and_can_be_repeated(on_ranks):
    def body(rank):
        with rank.connect(backlog_bytes=8 * MIB, timeout=3) as channel:
            if rank.number == 0:
                with pytest.raises(shm_tensor.Timeout, match=r"backlog of 8 MiB.*backlog_bytes"):
                    channel.send(noise(20 * MIB, seed=1))
                rank.tell("gave up")
                channel.send(noise(20 * MIB, seed=2))
            else:
                rank.hear("gave up")
                assert_identical(channel.recv(), noise(20 * MIB, seed=2))

    on_ranks(body)


def test_verify_on_one_rank_catches_a_write_to_a_tensor_that_was_handed_over():
    def body(rank):
        with rank.connect(verify=rank.number == 1) as channel:
            if rank.number == 0:
                tensor = channel.empty(100).zero_()
                address = tensor.data_ptr()
                channel.send(tensor)
                ctypes.memset(address + 50, 1, 1)
                channel.send(torch.ones(1))
            rank.meet()
            if rank.number == 1:
                with pytest.raises(shm_tensor.IntegrityError, match=r"rank 0 with tag 0.*checksum"):
                    channel.recv()
                assert channel.recv() == 1

    run_ranks(body)


def test_close_flushes_and_is_safe_twice(on_ranks, device):
    def body(rank):
        channel = rank.connect()
        if rank.number == 0:
            for i in range(5):
                channel.isend(noise(3 * MIB, seed=i, device=device))
            channel.close()
            channel.close()
            with pytest.raises(shm_tensor.ShmTensorError, match="closed"):
                channel.send(torch.ones(1))
        rank.meet()
        if rank.number == 1:
            for i in range(5):
                assert_identical(channel.recv(), noise(3 * MIB, seed=i, device=device))
            with pytest.raises(shm_tensor.PeerLost, match="rank 0 has closed"):
                channel.recv()

    on_ranks(body)


def test_several_threads_share_a_channel(on_ranks):
    def body(rank):
        def talk(tag):
            for i in range(50):
                tensor = noise(1 + i**3 * 20, seed=tag * 100 + i)
                work = channel.isend(tensor, tag)
                assert_identical(channel.recv(tag), tensor)
                work.wait()

        with rank.connect() as channel, ThreadPoolExecutor(4) as pool:
            list(pool.map(talk, range(4)))

    on_ranks(body)


def test_a_received_tensor_can_be_sent_straight_back(exchange):
    def sender(channel):
        for i in range(20):
            channel.send(noise(MIB, seed=i))
            assert_identical(channel.recv(), noise(MIB, seed=i))

    def receiver(channel):
        for _ in range(20):
            channel.isend(channel.recv())

    exchange(sender, receiver)


def test_inference_mode_is_no_obstacle(exchange):
    def receiver(channel):
        with torch.inference_mode():
            assert channel.recv().add_(1).tolist() == [[2, 2]] * 2
            out = torch.empty(2, 2).t()
        assert channel.recv(out=out).tolist() == [[1, 1]] * 2

    @torch.inference_mode()
    def sender(channel):
        for _ in range(2):
            channel.send(torch.ones(2, 2).t())

    exchange(sender, receiver)
