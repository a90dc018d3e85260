"""What only a real GPU can show. The conformance tests use one too, where there is one."""

import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

import shm_tensor
from shm_tensor._native.extension import _C
from support.ranks import KILLED, die, run_ranks
from support.tensors import HAS_GPU, MIB, assert_identical, noise

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_cuda_code = pytest.mark.skipif(
    not hasattr(_C, "launch_copy_checksum"), reason="built without CUDA code"
)
HALF_A_SECOND = 10**9  # In GPU clock cycles, roughly.


def shake_hands(channel):
    for _ in range(3):
        work = channel.isend(torch.ones(1, device="cuda"), 99)
        channel.recv(99)
        work.wait()
    torch.cuda.synchronize()


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_a_send_follows_a_slow_producer_on_a_side_stream(on_ranks, allocator):
    def body(rank):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
        with rank.connect() as channel, torch.cuda.stream(torch.cuda.Stream()):
            shake_hands(channel)
            if rank.number == 0:
                tensor = torch.zeros(MIB // 4, device="cuda")
                torch.cuda._sleep(HALF_A_SECOND)
                channel.isend(tensor.add_(7))
                del tensor
                torch.zeros(MIB // 4, device="cuda")  # Would reuse the storage.
            else:
                assert channel.recv().unique().tolist() == [7]
            rank.meet()

    on_ranks(body)


def test_a_slow_consumer_gets_every_tensor(on_ranks):
    def body(rank):
        with rank.connect() as channel:
            shake_hands(channel)
            if rank.number == 1:
                torch.cuda._sleep(HALF_A_SECOND)
            got = []
            for i in range(20):
                if rank.number == 0:
                    channel.send(torch.full((MIB // 4,), i, device="cuda"))
                    channel.recv()
                else:
                    got.append(channel.recv())
                    channel.send(torch.empty(0))
            return [tensor.unique().item() for tensor in got]

    assert on_ranks(body)[1] == list(range(20))


@needs_cuda_code
def test_ipc_is_used_whatever_each_rank_calls_the_gpu_and_the_host_does_not_wait():
    def body(rank):
        uuids = torch.cuda._raw_device_uuid_nvml()
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids[:: 1 - 2 * rank.number])
        with rank.connect() as channel:
            shake_hands(channel)
            assert channel.transport.cuda == "ipc"
            pooled = channel.empty(1000, device="cuda")
            torch.cuda._sleep(4 * HALF_A_SECOND)
            before = channel.stats()["copies"]
            channel.send(pooled.fill_(rank.number))
            assert channel.stats()["copies"] == before
            got = channel.recv()
            assert not torch.cuda.current_stream().query()
            assert got.unique().item() == rank.peer

    run_ranks(body)


def test_a_tensor_may_be_received_into_the_other_kind_of_device(exchange):
    def sender(channel):
        shake_hands(channel)
        for device in ("cuda", "cpu"):
            channel.send(noise(5000, device=device))

    def receiver(channel):
        shake_hands(channel)
        for device in ("cpu", "cuda"):
            out = torch.empty(5000, dtype=torch.uint8, device=device)
            assert_identical(channel.recv(out=out), noise(5000, device=device))

    exchange(sender, receiver)


@needs_cuda_code
@pytest.mark.parametrize("queues", ["8", "1"])
def test_a_peer_killed_before_its_gpu_has_sent_leaves_no_stream_stuck(queues):
    def body(rank):
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = queues  # Megatron sets 1.
        channel = rank.connect()
        shake_hands(channel)
        if rank.number == 0:
            torch.cuda._sleep(20 * HALF_A_SECOND)
            channel.send(torch.ones(1000, device="cuda"))
            rank.hear("queued")
            die()
        channel.recv()
        rank.tell("queued")
        with pytest.raises(shm_tensor.PeerLost):
            channel.recv()
        while not torch.cuda.current_stream().query():
            time.sleep(0.01)

    assert run_ranks(body, may_die=[0]) == [KILLED, None]


KERNEL = """
import torch, shm_tensor
for size in (1, 15, 4096, (1 << 24) + 9):
    for start in (0, 3):
        source = torch.randint(256, (start + size,), dtype=torch.uint8, device="cuda")[start:]
        copy, total = torch.zeros_like(source), torch.zeros(1, dtype=torch.int64, device="cuda")
        addresses = copy.data_ptr(), source.data_ptr()
        assert shm_tensor._C.launch_copy_checksum(*addresses, size, total.data_ptr(), 0) == 0
        assert total.item() % 2**64 == shm_tensor._C.checksum(source) and torch.equal(copy, source)
"""


@needs_cuda_code
@pytest.mark.parametrize("tool", [None, "memcheck", "racecheck"])
def test_the_kernel_copies_and_gives_the_cpus_checksum(tool):
    if tool and not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"] if tool else []
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(
        [*sanitizer, sys.executable, "-c", KERNEL], env=environment, check=True, timeout=500
    )
