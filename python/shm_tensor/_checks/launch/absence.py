"""Describes which ranks have not arrived."""

import itertools
import os
from collections import Counter

from .address import read_address
from .environment import uses_torchrun_store
from .problems import Problem


def describe_absence(arrivals: Counter[int], size: int) -> Problem | None:
    """Names the missing ranks, or returns None. `arrivals` counts each rank's sign-ins."""
    missing = [rank for rank in range(size) if rank not in arrivals]
    if not missing:
        return None
    cause = f"missing {_name_ranks(missing)} in a world of {size}"
    if repeated := sorted(rank for rank, times in arrivals.items() if times > 1):
        cause += f", and {_name_ranks(repeated)} arrived more than once"
    return Problem(
        "warning",
        cause,
        "Check in their logs that they started and reached this call, with the same address, port "
        "and world size. A rank that does not run this check counts as missing",
    )


def describe_unopened(url: str, error: OSError) -> Problem:
    """Says which store could not be opened."""
    cause, remedy = "the store cannot be opened", "Check that every rank reaches it"
    if url.startswith(("env:", "tcp:")):
        host, port, _ = read_address(os.environ, url)
        owner = "torchrun" if uses_torchrun_store(os.environ) else "rank 0"
        cause = f"{owner} has not opened the store at {host}:{port}"
        remedy = "Check that it was started, and that this address and port reach its node"
    return Problem("warning", f"{cause} ({error.strerror or error})", remedy)


def _name_ranks(ranks: list[int]) -> str:
    """Returns text such as "rank 3" or "ranks 1, 4-7"."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(runs)}"
