"""Sends CUDA tensors between two processes, as IPC does not work between threads.

Doctor runs it as a program, which prints its finding as JSON.
"""

import argparse
import time

import torch

from ...channel import connect
from ...errors import IntegrityError, ShmTensorError
from ..ranks import STEP_SECONDS, Rank, start_two_ranks
from .findings import failure, ok, warning

_REMEDY = "Run shm-tensor selftest --device cuda for more"
_ROUNDS = 20  # The first rounds go through the host, until the IPC handshake has ended.


def _exchange(rank: Rank) -> str | None:
    with connect(rank.peer, name="doctor", timeout=STEP_SECONDS, pool_bytes=1 << 20) as channel:
        for number in range(_ROUNDS):
            pattern = torch.arange(1000) + number
            sending = channel.isend(pattern.to(rank.device))
            if not torch.equal(channel.recv().cpu(), pattern):
                raise IntegrityError("a CUDA tensor arrived damaged")
            sending.wait()
            time.sleep(0.005)
        return channel.transport.cuda


def _try_transfers(rank: Rank) -> None:
    try:
        route = _exchange(rank)
    except ShmTensorError as error:
        failure("cuda", error.cause, error.remedy or _REMEDY).print_json()
        raise
    if rank.leads and route == "ipc":
        ok("cuda", "IPC works").print_json()
    elif rank.leads:
        warning("cuda", route or "no CUDA tensor was sent", _REMEDY).print_json()


if __name__ == "__main__":
    raise SystemExit(start_two_ranks(_try_transfers, argparse.Namespace(device="cuda"), fork=True))
