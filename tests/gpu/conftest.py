import functools

import pytest

from support.gpu import shake_hands
from support.ranks import run_ranks


@pytest.fixture(params=["shm", "distributed"])
def route(request):
    """A transport for CUDA IPC, and one for staging."""
    return request.param


@pytest.fixture
def pair(route):
    """Runs `sender` on rank 0 and `receiver` on rank 1, each given its channel and its rank."""

    def body(sender, receiver, rank):
        with rank.connect() as channel:
            shake_hands(channel)
            (receiver if rank.number else sender)(channel, rank)
            rank.meet("done")

    return lambda *both: run_ranks(functools.partial(body, *both), transport=route, seconds=45)
