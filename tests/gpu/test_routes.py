"""Which GPU and which route a tensor takes, and what the user hears of it."""

import contextlib
import ctypes
import logging
import os
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shm_tensor
from support.gpu import ON_STAND_IN, full, needs_gpu, needs_second_gpu, shake_hands, values
from support.ranks import die, eventually, run_ranks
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


def told_while(send, prepare=lambda rank: None, **options):
    """Returns the warnings and the log lines about CUDA that the sending rank gets."""

    def body(rank):
        lines = []
        prepare(rank)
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


@pytest.mark.parametrize(
    "setting", ["NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC", "NCCL_P2P_LEVEL=0"]
)
def test_nccls_settings_turn_ipc_off_without_a_warning(setting, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    warned, (line,) = told_while(lambda channel: channel.send(full(1)))
    assert not warned and line.endswith(f"staged: {setting}")


def test_a_full_pool_warns_once():
    def body(rank):
        with rank.connect() as channel, warnings.catch_warnings(record=True) as caught:
            shake_hands(channel)
            warnings.simplefilter("always")
            for _ in range(0 if rank.number else 4):
                channel.send(full(1, MIB // 2))
            rank.meet()
        return [str(one.message) for one in caught]

    (warning,) = run_ranks(body)[0]
    assert "have filled the pool of 4 MiB" in warning


@pytest.mark.parametrize("ending", ["exception", "dropped", "short timeout", "peer killed"])
def test_the_pool_is_freed_however_the_channel_ends(ending):
    def free_mib():
        return torch.cuda.mem_get_info()[0] / MIB

    def body(rank):
        channel = rank.connect(pool_bytes=256 * MIB, timeout=4 if "timeout" in ending else 30)
        shake_hands(channel)
        rank.meet("open")
        before = free_mib()
        rank.meet("measured")
        if rank.number == 1:
            return die() if ending == "peer killed" else rank.hear("freed")
        if ending == "dropped":
            del channel
        else:
            with contextlib.suppress(KeyError, shm_tensor.PeerLost), channel:
                if ending == "exception":
                    raise KeyError
                if ending == "peer killed":
                    channel.recv()
        # A real GPU counts the peer's pool too.
        assert eventually(lambda: free_mib() >= before + (250 if ON_STAND_IN else 500))
        return rank.tell("freed")

    run_ranks(body, may_die=[1])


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

    NVML = """
    #include <stdlib.h>
    #include <string.h>
    int nvmlInit_v2(void) { return 0; }
    int nvmlDeviceGetHandleByUUID(const char* uuid, void** gpu) {
      *gpu = 0;
      return strlen(uuid) != 40 || strncmp(uuid, "GPU-", 4) || uuid[12] != '-' || uuid[27] != '-';
    }
    int nvmlDeviceGetP2PStatus(void* a, void* b, int capability, int* status) {
      *status = capability == 2 && atoi(getenv("DISTANCE")) == 0 ? 0 : 5;
      return 0;
    }
    int nvmlDeviceGetTopologyCommonAncestor(void* a, void* b, int* level) {
      *level = atoi(getenv("DISTANCE"));
      return *level < 0;
    }
    """

    @pytest.mark.parametrize(
        ("level", "distance", "route"),
        [
            ("NVL", 0, "by ipc"),
            ("NVL", 10, "further apart than NCCL_P2P_LEVEL=NVL"),
            ("PXB", 20, "by ipc"),
            ("2", 30, "further apart"),
            ("PHB", 40, "by ipc"),
            ("PHB", 50, "further apart"),
            ("PHB", -1, "the path between the GPUs is unknown"),
            ("SYS", 50, "by ipc"),
        ],
    )
    def test_nccl_p2p_level_limits_the_distance(level, distance, route, tmp_path, monkeypatch):
        library = tmp_path / "nvml.so"
        command = [
            "cc",
            "-xc",
            "-",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libnvidia-ml.so.1",
            "-o",
            library,
        ]
        subprocess.run(command, input=NVML, text=True, check=True, timeout=60)
        monkeypatch.setenv("NCCL_P2P_LEVEL", level)
        monkeypatch.setenv("DISTANCE", str(distance))

        def choose_gpu(rank):
            torch.cuda.set_device(rank.number)
            full(0)
            ctypes.CDLL(library)

        _, (line,) = told_while(lambda channel: channel.send(full(1)), choose_gpu)
        assert route in line
