"""Runs a function on two ranks: two that it starts, or two of torchrun's."""

import argparse
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..errors import ShmTensorError
from .output import print_error

STEP_SECONDS = 120
_RUN_SECONDS = 3600


@dataclass(frozen=True)
class Rank:
    leads: bool
    peer: int
    device: torch.device
    arguments: argparse.Namespace
    queues: Sequence[Any] = ()  # To the peer and from it, if we started both on GPUs.


def under_torchrun() -> bool:
    # Not RANK, which some schedulers set for every shell in the job.
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def _select_device(kind: str, index: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(index % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _child(
    body: Callable[[Rank], None],
    arguments: argparse.Namespace,
    rank: int,
    store_file: str,
    queues: Sequence[Any],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store, limit = dist.FileStore(store_file, 2), timedelta(seconds=STEP_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    try:
        body(Rank(rank == 0, 1 - rank, _select_device(arguments.device, rank), arguments, queues))
    except (ShmTensorError, ValueError) as error:
        print_error(error)
        sys.exit(1)
    dist.destroy_process_group()


def _can_queue_cuda_tensors() -> bool:
    """Whether a multiprocessing queue can carry CUDA tensors: not with expandable segments.

    Torch either refuses to share those, or needs a system call that containers forbid.
    """
    settings = (os.environ.get(f"PYTORCH{kind}_ALLOC_CONF", "") for kind in ("", "_CUDA"))
    return not any("expandable_segments:True" in text.replace(" ", "") for text in settings)


def start_two_ranks(
    body: Callable[[Rank], None], arguments: argparse.Namespace, *, fork: bool = False
) -> int:
    """Runs `body` in two new processes, and returns the exit status.

    `fork` starts them sooner, but is safe only before this process has used CUDA.
    """
    context = mp.get_context("fork") if fork else mp.get_context("spawn")
    has_queues = arguments.device == "cuda" and _can_queue_cuda_tensors()
    queues = [context.Queue() for _ in range(2)] if has_queues else []
    with tempfile.TemporaryDirectory() as folder:
        store_file = os.path.join(folder, "store")
        # One rank's sending queue is the other's receiving queue.
        ranks = [
            context.Process(target=_child, args=(body, arguments, 0, store_file, queues)),
            context.Process(target=_child, args=(body, arguments, 1, store_file, queues[::-1])),
        ]
        deadline = time.monotonic() + _RUN_SECONDS
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                if not multiprocessing.connection.wait(running, deadline - time.monotonic()):
                    cause = f"the two ranks did not finish in {_RUN_SECONDS} s"
                    raise ShmTensorError(cause, "Run shm-tensor doctor")
            codes = [process.exitcode or 0 for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join(5)
    if min(codes) < 0:
        cause = f"a rank was ended by {signal.Signals(-min(codes)).name}"
        raise ShmTensorError(cause, "Check the memory limit, and run shm-tensor doctor")
    return int(any(codes))


def run_on_two_ranks(body: Callable[[Rank], None], arguments: argparse.Namespace) -> int:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        cause = f"--device cuda needs a GPU, and torch {torch.__version__} finds none"
        raise ShmTensorError(cause, "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if not under_torchrun():
        return start_two_ranks(body, arguments)
    dist.init_process_group("gloo", timeout=timedelta(seconds=_RUN_SECONDS))
    # Use the first and the last rank, which are on different nodes if there are several.
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    if rank in (0, last):
        device = _select_device(arguments.device, int(os.environ["LOCAL_RANK"]))
        body(Rank(rank == 0, last - rank, device, arguments))
    dist.barrier()
    dist.destroy_process_group()
    return 0
