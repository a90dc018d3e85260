"""Runs torch's init under a roll call, and explains its failure."""

import contextlib
import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ...errors import ShmTensorError, Timeout
from .environment import uses_torchrun_store
from .place import Place
from .problems import error_like, merge
from .roll_call import RollCall, groups_formed
from .stores import innermost

_OUTSIDER_SECONDS = 90.0


def init_with_roll_call(init: Callable[[], None], roll_call: RollCall) -> None:
    """Calls `init`. If it fails, raises an error that names the missing ranks and the problems."""
    try:
        with roll_call:
            init()
    except RuntimeError as error:
        if explained := _explain(error, roll_call):
            raise explained from error
        raise
    groups_formed[roll_call.size] += 1
    if roll_call.url.startswith(("env:", "tcp:")) and roll_call.size > 1:
        with contextlib.suppress(RuntimeError):  # A rank that did not wait has yet to sign in.
            roll_call.sign_in(innermost(distributed_c10d._get_default_store()))
        # With NCCL under torchrun, init returns without waiting for the other ranks.
        has_waited = not uses_torchrun_store(os.environ) or "gloo" in dist.get_backend_config()
        if roll_call.rank in (0, roll_call.size - 1) and not has_waited:
            roll_call.linger()


def wait_for_an_outsider(place: Place, roll_call: RollCall) -> None:
    """Raises Timeout unless a rank that torchrun did not start soon comes to its store.

    This wait comes before torch's, whose timeout would also bind every later collective.
    """
    timeout = timedelta(seconds=roll_call.limit)
    store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=timeout))
    # A rank that does not run the check never signs in, but gloo posts its address.
    signs = [(store, f"default_pg/0//cpu//0/{n}") for n in (place.sizes[0].value, place.size - 1)]
    signs.append((innermost(store), roll_call.key))
    deadline = time.monotonic() + _OUTSIDER_SECONDS
    while not any(holder.check([key]) for holder, key in signs):
        if time.monotonic() > deadline:
            cause, remedy = merge(place.problems())
            cause = f"no rank from outside torchrun came in {_OUTSIDER_SECONDS:g} s: {cause}"
            remedy += ". To wait for ranks that are started elsewhere, pass rank or timeout"
            raise error_like(dist.DistStoreError(), Timeout, cause, remedy)
        time.sleep(0.1)


def _explain(error: RuntimeError, roll_call: RollCall) -> ShmTensorError | None:
    """Returns torch's error with its likely cause, or None if the check knows of none."""
    if isinstance(error, ShmTensorError):
        return None
    rank, limit = roll_call.rank, roll_call.limit
    headline, _, _ = str(error).partition("\n")  # A C++ stack trace may follow.
    from_torch = f"(torch: {headline})"
    if rank == 0 and "address already in use" in str(error).lower():
        remedy = "Check that no other job has the port, and that only one process has rank 0"
        cause = f"rank 0 cannot open the store {from_torch}"
        return error_like(error, ShmTensorError, cause, remedy)
    # torch 2.4 gives up connecting once its next try, a second later, would be too late.
    has_timed_out = roll_call.waited() >= limit - (1 if "timed out" in headline else 0)
    cause, remedy = merge(filter(None, (roll_call.absence, *roll_call.problems)))
    if has_timed_out:
        cause = f"rank {rank} gave up after {limit:g} s: {cause or 'the group did not form'}"
        remedy = remedy or "Read the other ranks' logs"
        return error_like(error, Timeout, f"{cause} {from_torch}", remedy)
    if roll_call.absence is not None:
        cause = f"rank {rank} failed while it was waiting {from_torch}. Until then: {cause}"
        return error_like(error, ShmTensorError, cause, remedy)
    return None
