"""init_process_group, with the launch checked first."""

import functools
import operator
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import constants, device_mesh, distributed_c10d

from ...errors import ShmTensorError
from . import environment
from .environment import Claim, Launch
from .roll_call import RollCall

# torch closes its store with the group, so a second roll call could split between two servers.
_roll_calls_held: set[tuple[object, int]] = set()


def init_distributed(backend: str | None = None, **kwargs: Any) -> None:
    """Checks the launch, waits for every rank, then calls init_process_group with these arguments.

    `rank` and `world_size` default to those of torchrun, Slurm or Open MPI. Every rank must call
    it. Raises ShmTensorError at once if the launch cannot work, and Timeout if ranks stay away.
    """
    _check_and_init(dist.init_process_group, backend, **kwargs)


def check_every_init() -> None:
    """Sends later calls of torch's init_process_group through the same check."""
    original = dist.init_process_group
    if getattr(original, "checks_the_launch", False):
        return

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        _check_and_init(original, *args, **kwargs)

    vars(init_process_group)["checks_the_launch"] = True
    for module in (dist, distributed_c10d, device_mesh):
        vars(module)["init_process_group"] = init_process_group


def launch_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables that are set. They come from a fixed list, which has no secret."""
    return {name: environ[name] for name in environment.VARIABLES if name in environ}


def launch_problems(environ: Mapping[str, str]) -> list[str]:
    """What would stop several ranks from meeting in this environment, each with its remedy."""
    problems: list[str] = []
    try:
        launch = environment.read_launch(environ)
        problems += launch.problems()
        if any(size.value > 1 for size in launch.sizes):
            host, _ = environment.master_address(environ)
            problems += environment.localhost_problems(launch, host, f"MASTER_ADDR={host}", environ)
    except ShmTensorError as error:
        problems.append(str(error))
    return problems


def _check_and_init(
    init: Callable[..., None],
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
    url = urlparse(init_method or "env://")
    backend_name = str(backend).lower()
    needs_no_launcher = backend_name in ("mpi", "fake") or (
        store is not None and (rank, world_size) == (0, 1)
    )
    if needs_no_launcher or dist.is_initialized() or url.scheme not in ("env", "tcp", "file"):
        init(backend, init_method, timeout, world_size, rank, store, *args, **kwargs)
        return

    query = dict(parse_qsl(url.query))
    launch = environment.read_launch(
        os.environ, _argument("rank", rank, query), _argument("world_size", world_size, query)
    )
    our_rank, size = _place_in(launch)
    address = None if store is not None or url.scheme == "file" else _address(init_method, launch)
    roll_call = RollCall(our_rank, size, _time_limit(timeout, backend_name))

    meeting = (address or url.path, size)
    meeting_place = store  # Held until torch has its own, or rank 0's server would close.
    if size > 1 and (store is not None or meeting not in _roll_calls_held):
        if address is not None:
            meeting_place = _tcp_store(roll_call, our_rank, *address, query)
        elif meeting_place is None:
            meeting_place = _file_store(url.path, size)
        roll_call.wait_for_all(meeting_place)
        _roll_calls_held.add(meeting)
    if not query.keys() & {"rank", "world_size"}:
        rank, world_size = our_rank, size
    init(backend, init_method, timeout, world_size, rank, store, *args, **kwargs)


def _argument(name: str, value: Any, query: Mapping[str, str]) -> Claim | None:
    if query.get(name, "").isdecimal():
        return Claim(f"init_method's {name}", int(query[name]))
    if value is None or value == -1:
        return None
    try:
        return Claim(f"the argument {name}", operator.index(value))
    except TypeError:
        raise ShmTensorError(f"the argument {name}={value!r} is not an int. Convert it") from None


def _place_in(launch: Launch) -> tuple[int, int]:
    _refuse(*launch.problems())
    if not (launch.ranks and launch.sizes):
        unknown = [n for n, v in (("RANK", launch.ranks), ("WORLD_SIZE", launch.sizes)) if not v]
        _refuse(
            f"no launcher has set {' or '.join(unknown)}. Start the script with torchrun, srun or "
            "mpirun, or pass rank and world_size"
        )
    return launch.ranks[0].value, launch.sizes[0].value


def _address(init_method: str | None, launch: Launch) -> tuple[str, int]:
    url = urlparse(init_method or "env://")
    if url.scheme == "env":
        host, port = environment.master_address(os.environ)
        setting = f"MASTER_ADDR={host}"
    else:
        setting = f"init_method={init_method!r}"
        try:
            host, port = url.hostname or "", -1 if url.port is None else url.port
        except ValueError:
            host, port = "", -1
        if not host or port < 0:
            _refuse(f"{setting} lacks a host or a valid port. Write it as tcp://node0:29500")
    _refuse(*environment.localhost_problems(launch, host, setting, os.environ))
    return host, port


def _refuse(*problems: str) -> None:
    if problems:
        raise ShmTensorError(".\n".join(problems))


def _time_limit(timeout: object, backend_name: str) -> timedelta:
    if timeout is None:
        for_nccl = constants.default_pg_nccl_timeout if backend_name == "nccl" else None
        return for_nccl or constants.default_pg_timeout
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ShmTensorError(
            f"timeout={timeout!r} is not a positive timedelta. Pass, say, timedelta(minutes=10)"
        )
    return timeout


def _tcp_store(
    roll_call: RollCall, rank: int, host: str, port: int, query: Mapping[str, str]
) -> dist.Store:
    if environment.uses_torchrun_store(os.environ):
        return roll_call.join_store(host, port, "torchrun")
    if rank != 0:
        return roll_call.join_store(host, port, "rank 0")
    use_libuv = query.get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"
    return roll_call.host_store(host, port, use_libuv)


def _file_store(path: str, size: int) -> dist.Store:
    # FileStore itself would wait five minutes for the folder to appear.
    if not os.path.isdir(os.path.dirname(path)):
        _refuse(
            f"the folder of init_method's file {path!r} does not exist. Create it where all "
            "ranks see it, and write the method as file:///shared/folder/name"
        )
    return dist.FileStore(path, size)
