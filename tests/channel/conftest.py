import functools

import pytest

from support.ranks import run_ranks
from support.tensors import DEVICES


@pytest.fixture(params=["shm", "distributed"])
def on_ranks(request):
    """run_ranks, once for each transport that needs no special device."""
    return functools.partial(run_ranks, transport=request.param)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def exchange(on_ranks):
    """Runs `sender` on rank 0 and `receiver` on rank 1, each given its channel."""

    def run(sender, receiver, **options):
        def body(rank):
            with rank.connect(**options) as channel:
                result = (receiver if rank.number else sender)(channel)
                rank.meet("done")
                return result

        return on_ranks(body)

    return run
