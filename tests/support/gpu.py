"""For tests that need a GPU, or the stand-in for CUDA."""

import ctypes
import mmap
import os
import time

import pytest
import torch

from support.tensors import HAS_GPU

ON_STAND_IN = "cuda_stand_in" in os.environ.get("PYTHONPATH", "")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_second_gpu = pytest.mark.skipif(
    not HAS_GPU or torch.cuda.device_count() < 2, reason="needs a second GPU"
)

_pages = []  # They stay pinned, so they must stay mapped.


class Gate:
    """Holds a stream, as a long kernel or a collective would, until any rank opens it.

    Make it before the ranks fork.
    """

    def __init__(self):
        self._page = mmap.mmap(-1, mmap.PAGESIZE)
        _pages.append(self._page)

    def hold_current_stream(self):
        portable_and_mapped, at_least = 3, 0
        word = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(word, mmap.PAGESIZE, portable_and_mapped)
        )
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert wait(stream, ctypes.c_uint64(word), 1, at_least) == 0

    def open(self):
        self._page[0] = 1


def full(value, numel=1000):
    return torch.empty(numel, device="cuda").fill_(value)


def values(tensor):
    return tensor.cpu().unique().tolist()


def shake_hands(channel):
    """Exchanges tensors until both ranks have settled their routes.

    It also loads the kernel of full(), as loading may wait for the whole GPU.
    """
    for _ in range(10):
        work = channel.isend(full(0), 99)
        channel.recv(99)
        work.wait()
        torch.cuda.synchronize()
        time.sleep(0.005)
    assert (channel.transport.cuda == "ipc") == (channel.transport == "shm"), channel.transport
