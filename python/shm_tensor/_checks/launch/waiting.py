"""Runs torch's init under a roll call, and explains its failure."""

import functools
import os
from collections import Counter
from collections.abc import Callable
from urllib.parse import urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ...errors import ShmTensorError, Timeout
from .address import read_address
from .environment import uses_torchrun_store
from .place import Place
from .problems import Problem, error_like, merge
from .roll_call import RollCall
from .stores import innermost, open_store

# Groups formed so far, by world size. A store may outlive a group, so each needs its own key.
_groups_formed: Counter[int] = Counter()


def init_with_roll_call(
    init: Callable[[], None],
    place: Place,
    url: str,
    store: dist.Store | None,
    limit: float,
    problems: list[Problem],
) -> None:
    """Calls `init`. If it fails, raises an error that names the missing ranks and `problems`."""
    is_tcp = urlparse(url).scheme in ("env", "tcp")
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_groups_formed[place.size]}"
    roll_call = RollCall(
        place.rank,
        place.size,
        limit,
        f"shm_tensor/roll_call/{place.size}/{attempt}",
        functools.partial(open_store, url, store, place.size),
        _unopened_store(url, is_tcp),
        problems,
    )
    try:
        with roll_call:
            init()
    except RuntimeError as error:
        if explained := _explain(error, place.rank, roll_call, limit, problems):
            raise explained from error
        raise
    _groups_formed[place.size] += 1
    if is_tcp and place.size > 1:
        roll_call.sign_in_late(innermost(distributed_c10d._get_default_store()))
        if place.rank in (0, place.size - 1) and _init_did_not_wait():
            roll_call.linger()


def _init_did_not_wait() -> bool:
    """Whether init returned without waiting for the other ranks, as with NCCL under torchrun."""
    return uses_torchrun_store(os.environ) and "gloo" not in dist.get_backend_config()


def _unopened_store(url: str, is_tcp: bool) -> Problem:
    if not is_tcp:
        return Problem("warning", "the store cannot be opened", "Check that every rank reaches it")
    address = read_address(os.environ, url)
    owner = "torchrun" if uses_torchrun_store(os.environ) else "rank 0"
    return Problem(
        "warning",
        f"{owner} has not opened the store at {address.host}:{address.port}",
        "Check that it was started, and that this address and port reach its node",
    )


def _explain(
    error: RuntimeError, rank: int, roll_call: RollCall, limit: float, problems: list[Problem]
) -> ShmTensorError | None:
    """Returns torch's error with its likely cause, or None if the check knows of none."""
    if isinstance(error, ShmTensorError):
        return None
    headline, _, _ = str(error).partition("\n")  # A C++ stack trace may follow.
    from_torch = f"(torch: {headline})"
    if rank == 0 and "address already in use" in str(error).lower():
        remedy = "Check that no other job has the port, and that only one process has rank 0"
        return error_like(
            error, ShmTensorError, f"rank 0 cannot open the store {from_torch}", remedy
        )
    # torch 2.4 gives up connecting once its next try, a second later, would be too late.
    has_timed_out = roll_call.waited() >= limit - (1 if "timed out" in headline else 0)
    cause, remedy = merge(filter(None, (roll_call.absence, *problems)))
    if has_timed_out:
        cause = f"rank {rank} gave up after {limit:g} s: {cause or 'the group did not form'}"
        remedy = remedy or "Read the other ranks' logs"
        return error_like(error, Timeout, f"{cause} {from_torch}", remedy)
    if roll_call.absence is not None:
        cause = f"rank {rank} failed while it was waiting {from_torch}. Until then: {cause}"
        return error_like(error, ShmTensorError, cause, remedy)
    return None
