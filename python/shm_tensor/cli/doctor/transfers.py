"""The checks that need the extension: GPUs, and real transfers."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import _torch_guard
from ..._connect.placement import local_rank
from ..._native.stamp import read_stamp
from ..._settings import TRANSPORTS
from ...channel import TransportInfo, connect
from ...errors import IntegrityError, NoTransport, ShmTensorError
from ..ranks import under_torchrun
from .findings import Finding, failure, ok, warning
from .trials import start_trial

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
    if cuda["enabled"]:
        yield from _check_architectures(cuda["archs"])
    else:
        detail = f"with verify=True, CUDA tensors go through host memory: {cuda['reason']}"
        yield warning("gpu", detail, f"Install a toolkit that matches torch, then: {rebuild}")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        yield from start_trial("cuda", deadline, "Run shm-tensor selftest --device cuda for more")


def _check_architectures(archs: list[str]) -> Iterator[Finding]:
    models = {torch.cuda.get_device_name(gpu): gpu for gpu in range(torch.cuda.device_count())}
    for name, gpu in models.items():
        try:
            _torch_guard.check_device(gpu)
        except RuntimeError as error:
            yield _failure_from("gpu", error, "Check the driver with nvidia-smi")
        else:
            yield ok("gpu", f"{name} suits the built architectures, {' '.join(archs)}")


def _failure_from(check: str, error: BaseException, fallback: str) -> Finding:
    """Returns a failure with the error's cause and remedy, or else its text and `fallback`."""
    cause, remedy = getattr(error, "cause", str(error)), getattr(error, "remedy", "")
    return failure(check, cause, remedy or fallback)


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
            raise IntegrityError("a test tensor arrived damaged", "Report this output as a bug")
        sending.wait()
        return channel.transport


def _check_transport(name: str, deadline: float) -> Iterator[Finding]:
    exchange = functools.partial(_exchange, dist.HashStore(), name, deadline)
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(exchange, (0, 1), (1, 0)))
    except ShmTensorError as error:
        cause = error.reasons[name] if isinstance(error, NoTransport) else error.cause
        yield (failure if name == "shm" else warning)(name, cause, _REMEDIES[name])
    else:
        yield ok(name, "a tensor went each way")


def _select_the_jobs_gpu() -> None:
    """Selects the GPU that the job would use, since that decides which adapter is tried."""
    with contextlib.suppress(RuntimeError):  # The check of the GPUs reports it.
        if torch.cuda.is_available():
            torch.cuda.init()
            torch.cuda.set_device(local_rank(0) % torch.cuda.device_count())


def _check_neighbours(deadline: float) -> Iterator[Finding]:
    remedy = "Run doctor on every rank, and read the other rank's report"
    try:
        limit = timedelta(seconds=max(deadline - time.monotonic(), 0.1))
        store, rank, world = next(dist.rendezvous("env://", timeout=limit))
    except (RuntimeError, ValueError) as error:
        yield failure("neighbours", f"no store: {error}", "Check MASTER_ADDR and MASTER_PORT")
        return
    exchange = functools.partial(_exchange, store, "auto", deadline, rank)
    peers = sorted({(rank - 1) % world, (rank + 1) % world})
    with ThreadPoolExecutor(initializer=_select_the_jobs_gpu) as threads:
        trials = {peer: threads.submit(exchange, peer) for peer in peers}
    for peer, trial in trials.items():
        check = f"rank {peer}"
        if (problem := trial.exception()) is not None:
            yield _failure_from(check, problem, remedy)
        elif (transport := trial.result()) == "distributed":
            yield warning(check, f"reached by {transport!r}", "For more speed, make RDMA work")
        else:
            yield ok(check, f"reached by {transport}")


def checks(deadline: float) -> dict[str, Iterator[Finding]]:
    found = {"gpu": _check_gpus(deadline)}
    found |= {name: _check_transport(name, deadline) for name in TRANSPORTS}
    if under_torchrun():
        found["neighbours"] = _check_neighbours(deadline)
    return found
