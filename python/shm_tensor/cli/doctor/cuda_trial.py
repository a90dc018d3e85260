"""Sends CUDA tensors between two processes, as IPC does not work between threads.

Doctor runs it as a program, which prints its finding as JSON.
"""

import argparse

from ...errors import ShmTensorError
from ..ranks import Rank, run_on_two_ranks
from ..selftest import exchange_all
from .findings import failure, ok, warning

_REMEDY = "Run shm-tensor selftest --device cuda for more"


def try_transfers(rank: Rank) -> None:
    try:
        route = exchange_all(rank).cuda
    except ShmTensorError as error:
        failure("cuda", error.cause, error.remedy or _REMEDY).print_json()
        raise
    if rank.leads and route == "ipc":
        ok("cuda", "IPC works").print_json()
    elif rank.leads:
        warning("cuda", route or "no CUDA tensor was sent", _REMEDY).print_json()


if __name__ == "__main__":
    arguments = argparse.Namespace(device="cuda", transport=None)
    raise SystemExit(run_on_two_ranks(try_transfers, arguments))
