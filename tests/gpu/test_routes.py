"""Which GPU and which route a tensor takes, and what the user hears of it."""

import ctypes
import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.gpu import ON_STAND_IN, full, needs_gpu, needs_second_gpu, shake_hands, values
from support.ranks import run_ranks
from support.tensors import MIB

pytestmark = needs_gpu


@needs_second_gpu
@pytest.mark.parametrize("naming", ["set_device", "in another order", "one each"])
def test_ipc_works_between_two_gpus_whatever_each_rank_calls_them(naming):
    def body(rank):
        first_two = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
        ours = first_two[:: 1 - 2 * rank.number]
        if naming == "set_device":
            torch.cuda.set_device(rank.number)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ours[0] if naming == "one each" else ",".join(ours)
        with rank.connect() as channel:
            shake_hands(channel)
            channel.send(full(rank.number))
            assert values(channel.recv()) == [rank.peer]
            rank.meet()

    run_ranks(body)


@needs_second_gpu
def test_no_thread_of_ours_or_the_callers_opens_another_gpu(route):
    def body(rank):
        torch.cuda.set_device(1)
        full(0)
        with rank.connect() as channel, ThreadPoolExecutor() as thread:
            channel.send(full(1))
            assert thread.submit(channel.recv).result().device == torch.device("cuda", 1)
            shake_hands(channel)
            work = channel.irecv(out=full(0))
            channel.send(full(2))
            rank.meet()
            assert values(work.wait()) == [2]
        assert not torch._C._cuda_hasPrimaryContext(0)

    run_ranks(body, transport=route)


@needs_second_gpu
def test_tensors_of_another_gpu_go_by_the_channels(pair):
    def sender(channel, rank):
        for _ in range(2):
            channel.send(full(7).to("cuda:1"))

    def receiver(channel, rank):
        for receive in (channel.recv, lambda out: channel.irecv(out=out).wait()):
            assert values(receive(out=full(0).to("cuda:1"))) == [7]

    pair(sender, receiver)


def told_while(send, **options):
    """Returns the warnings and the log lines about CUDA that the sending rank gets."""

    def body(rank):
        lines = []
        with rank.connect(**options) as channel, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            log = logging.getLogger("shm_tensor")
            log.setLevel(logging.INFO)
            log.addFilter(lambda record: lines.append(record.getMessage()))
            for _ in range(10):
                if rank.number == 0:
                    send(channel)
                    channel.recv()
                else:
                    assert values(channel.recv()) == [1]
                    channel.send(torch.empty(0))
        return [str(one.message) for one in caught], [line for line in lines if "CUDA" in line]

    return run_ranks(body)[0]


@pytest.mark.parametrize(
    ("transport", "how"),
    [("shm", "by ipc"), ("distributed", "staged: CUDA IPC needs the shm transport")],
)
def test_the_expected_route_is_logged_once_without_a_warning(transport, how):
    told = told_while(lambda channel: channel.send(full(1)), transport=transport)
    assert told == ([], [f"shm_tensor: channel 'default' 0 -> 1 sends CUDA tensors {how}"])


def test_a_tensor_larger_than_the_pool_warns_once():
    (warning,), _ = told_while(lambda channel: channel.send(full(1, 2 * MIB)))
    assert "a tensor of 8 MiB does not fit the pool of 4 MiB. Raise pool_bytes" in warning


if ON_STAND_IN:  # Which can be told to fail.

    def test_losing_ipc_warns_once_with_the_reason():
        def send(channel):
            out_of_memory, always = 2, -1
            ctypes.CDLL("libcuda.so.1").stand_in_fail(b"cuMemAlloc_v2", out_of_memory, always)
            channel.send(full(1))

        (warning,), (line,) = told_while(send)
        assert "go through host memory" in warning
        assert "CUDA_ERROR_OUT_OF_MEMORY" in warning and "CUDA_ERROR_OUT_OF_MEMORY" in line
