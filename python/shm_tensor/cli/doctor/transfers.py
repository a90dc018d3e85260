"""The checks that need the extension: GPUs, and real transfers."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import _torch_guard
from ..._native.stamp import read_stamp
from ..._settings import TRANSPORTS
from ...channel import TransportInfo, connect
from ...errors import IntegrityError, ShmTensorError
from ..ranks import under_torchrun
from .environment import start_python
from .findings import Finding, failure, ok, warning

_REMEDIES = {
    "shm": "Ranks on this host will use a slower transport until that is mended",
    "rdma": "None is needed on one host. Between hosts, torch.distributed is used instead",
    "distributed": "Set GLOO_SOCKET_IFNAME. Until then, hosts need RDMA to reach each other",
}


def _check_gpus(deadline: float) -> Iterator[Finding]:
    if not torch.cuda.is_available():
        yield ok("gpu", f"torch {torch.__version__} sees none; CPU tensors work")
        return
    cuda, rebuild = read_stamp()["cuda"], read_stamp()["rebuild"]
    if not cuda["enabled"]:
        detail = f"CUDA tensors go through host memory: {cuda['reason']}"
        yield warning("gpu", detail, f"Install a toolkit that matches torch, then: {rebuild}")
    gpus = range(torch.cuda.device_count() * cuda["enabled"])
    for name, gpu in {torch.cuda.get_device_name(gpu): gpu for gpu in gpus}.items():
        try:
            _torch_guard.check_device(gpu)
        except RuntimeError as error:
            detail, _, remedy = str(error).partition(". ")
            yield failure("gpu", detail, remedy)
        else:
            yield ok("gpu", f"{name} suits the built architectures, {' '.join(cuda['archs'])}")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        yield _try_cuda(deadline)


def _try_cuda(deadline: float) -> Finding:
    """IPC works only between processes, so this one cannot be tried with two threads."""
    status, output, error = start_python(
        ["-m", "shm_tensor", "selftest", "--device=cuda"], deadline
    )()
    route = "".join(re.findall(r"CUDA tensors: (.*)\)>", output))
    remedy = "Run shm-tensor selftest --device cuda for more"
    if status is None:
        return warning("cuda", "the trial did not end in time", remedy)
    if status != 0:
        return failure("cuda", error, remedy)
    return ok("cuda", "IPC works") if route == "ipc" else warning("cuda", route, remedy)


def _exchange(
    store: dist.Store, transport: str, deadline: float, rank: int, peer: int
) -> TransportInfo:
    pattern = torch.arange(100_000)
    with connect(
        peer,
        name="doctor",
        store=store,
        rank=rank,
        transport=transport,
        timeout=max(deadline - time.monotonic(), 0.1),
        pool_bytes=1 << 20,
        verify=True,
    ) as channel:
        sending = channel.isend(pattern + rank)
        if not torch.equal(channel.recv(), pattern + peer):
            raise IntegrityError("a test tensor arrived damaged")
        sending.wait()
        return channel.transport


def _check_transport(name: str, deadline: float) -> Iterator[Finding]:
    exchange = functools.partial(_exchange, dist.HashStore(), name, deadline)
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(exchange, (0, 1), (1, 0)))
    except ShmTensorError as error:
        cause = re.sub(
            r"^rank \d.*?: (no transport works\. \w+: )?| A named transport.*", "", str(error)
        )
        yield (failure if name == "shm" else warning)(name, cause, _REMEDIES[name])
    else:
        yield ok(name, "a tensor went each way")


def _check_neighbours(deadline: float) -> Iterator[Finding]:
    remedy = "Run doctor on every rank, and read the other rank's report"
    try:
        limit = timedelta(seconds=max(deadline - time.monotonic(), 0.1))
        store, rank, world = next(dist.rendezvous("env://", timeout=limit))
    except (RuntimeError, ValueError) as error:
        yield failure("neighbours", f"no store: {error}", "Check MASTER_ADDR and MASTER_PORT")
        return
    exchange = functools.partial(_exchange, store, "auto", deadline, rank)
    with ThreadPoolExecutor() as threads:
        trials = {
            peer: threads.submit(exchange, peer)
            for peer in {(rank - 1) % world, (rank + 1) % world}
        }
    for peer, trial in sorted(trials.items()):
        check = f"rank {peer}"
        if (problem := trial.exception()) is not None:
            yield failure(check, str(problem), remedy)
        elif (transport := trial.result()) == "distributed":
            yield warning(check, f"reached by {transport!r}", "For more speed, make RDMA work")
        else:
            yield ok(check, f"reached by {transport}")


def checks(deadline: float) -> dict[str, Callable[[], Iterator[Finding]]]:
    found = {"gpu": functools.partial(_check_gpus, deadline)}
    found |= {name: functools.partial(_check_transport, name, deadline) for name in TRANSPORTS}
    if under_torchrun():
        found["neighbours"] = functools.partial(_check_neighbours, deadline)
    return dict(found)
