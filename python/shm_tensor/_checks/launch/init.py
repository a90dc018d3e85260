"""init_process_group, with the launch checked first and its failures explained."""

import functools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import constants, device_mesh, distributed_c10d

from ..._settings import parse_switch, read_variable
from .environment import uses_torchrun_store
from .place import read_place
from .problems import Problem, Refusal, merge, warn_once
from .review import review_call
from .roll_call import RollCall
from .waiting import init_with_roll_call, wait_for_an_outsider


def init_distributed(backend: str | None = None, **kwargs: Any) -> None:
    """Checks the launch, then calls init_process_group with these arguments.

    `rank` and `world_size` default to those of torchrun, Slurm or Open MPI. Raises ShmTensorError
    at once if the launch cannot work, warns if it looks wrong, and names the ranks that stay
    away, also in Timeout. SHM_TENSOR_LAUNCH_CHECK=off leaves only the defaults.
    """
    _checked(dist.init_process_group)(backend, **kwargs)


def check_every_init() -> None:
    """Sends later calls of torch's init_process_group through the same check."""
    checked = _checked(dist.init_process_group)
    for module in (dist, distributed_c10d, device_mesh):
        vars(module)["init_process_group"] = checked


def _checked(original: Callable[..., None]) -> Callable[..., None]:
    if getattr(original, "checks_the_launch", False):
        return original

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        _check_and_init(original, *args, **kwargs)

    vars(init_process_group)["checks_the_launch"] = True
    return init_process_group


def _check_and_init(
    original: Callable[..., None],
    /,
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Checks the launch, and then calls torch's init_process_group under a roll call.

    A launch that cannot work raises Refusal, and one that looks wrong gets a warning. A one-rank
    group on its own store, MPI, the fake backend and unknown URL schemes go to torch unchecked.
    """

    def init() -> None:
        original(backend, init_method, timeout, world_size, rank, store, *args, **kwargs)

    url = "" if store is not None else init_method or "env://"
    parts, backend_name = urlparse(url), str(backend).lower()
    is_private = store is not None and (rank, world_size) == (0, 1)
    is_foreign = backend_name in ("mpi", "fake") or parts.scheme not in ("", "env", "tcp", "file")
    if is_private or is_foreign or dist.is_initialized():
        return init()

    place = read_place(os.environ, url, rank, world_size)
    url_has_place = dict(parse_qsl(parts.query)).keys() & {"rank", "world_size"}
    if place.ranks and place.sizes and not url_has_place:
        rank, world_size = place.rank, place.size
    if _is_turned_off():
        return init()

    limit = _seconds_allowed(timeout, backend_name)
    problems = list(review_call(place, url, os.environ))
    if any(problem.level == "failure" for problem in problems):
        raise Refusal(*merge(problem for problem in problems if problem.level != "hint"))
    for problem in problems:
        if problem.level == "warning":
            warn_once(problem)
    roll_call = RollCall(place, url, store, limit, problems)
    if timeout is None and uses_torchrun_store(os.environ) and place.only_enlarges_the_world():
        wait_for_an_outsider(place, roll_call)
    return init_with_roll_call(init, roll_call)


def _is_turned_off() -> bool:
    try:
        return read_variable("SHM_TENSOR_LAUNCH_CHECK", parse_switch) is False
    except ValueError as error:  # Not a reason to stop a launch.
        warn_once(Problem("warning", str(error), "The check stays on"))
        return False


def _seconds_allowed(timeout: object, backend_name: str) -> float:
    if timeout is None:
        for_nccl = constants.default_pg_nccl_timeout if backend_name == "nccl" else None
        timeout = for_nccl or constants.default_pg_timeout
    if not isinstance(timeout, timedelta):
        cause = f"timeout={timeout!r} is not a timedelta"
        raise Refusal(cause, "Pass, say, timedelta(minutes=10)")
    return timeout.total_seconds() if timeout > timedelta(0) else math.inf  # 0 is torch's "never".
