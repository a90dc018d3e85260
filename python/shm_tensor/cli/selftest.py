"""shm-tensor selftest: sends all kinds of tensors between two ranks, and checks every byte."""

import argparse
import warnings
from collections.abc import Callable, Iterator

import torch

from ..channel import Channel, connect
from ..errors import IntegrityError
from .ranks import STEP_SECONDS, Rank, run_on_two_ranks

_POOL_BYTES = 8 << 20
_DTYPES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2"
)
_Make = Callable[..., torch.Tensor]


def _cases(make: _Make) -> Iterator[tuple[str, list[torch.Tensor]]]:
    yield "every dtype", [make(33, 7, dtype=getattr(torch, name)) for name in _DTYPES.split()]
    yield "strided", [make(64, 48).t(), make(50, 50)[3::4, 1::3], make(1, 9).expand(5, 9)]
    yield "0-d and empty", [make(), make(0), make(3, 0, 2)]
    yield "larger than the pool", [make(_POOL_BYTES * 3 + 5, dtype=torch.uint8)]
    yield "more than the pool, all held", [make(1 << 18) for _ in range(24)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8)


def _expect(case: str, got: torch.Tensor, sent: torch.Tensor) -> None:
    same_type = got.dtype == sent.dtype and got.shape == sent.shape and got.is_cuda == sent.is_cuda
    if not same_type or not torch.equal(_bytes_of(got), _bytes_of(sent)):
        raise IntegrityError(
            f"selftest failed ({case}): {sent.dtype}{list(sent.shape)} did not arrive as sent",
            "Report this as a bug, with the output of shm-tensor doctor",
        )


def _exchange(
    channel: Channel, case: str, ours: list[torch.Tensor], theirs: list[torch.Tensor]
) -> None:
    sends = [channel.isend(tensor, tag) for tag, tensor in enumerate(ours)]
    received = [channel.recv(tag) for tag in reversed(range(len(theirs)))]
    for work in sends:
        work.wait()
    for got, sent in zip(reversed(received), theirs, strict=True):
        _expect(case, got, sent)

    for tensor, sent in zip(ours, theirs, strict=True):
        if tensor.nbytes <= _POOL_BYTES:
            tensor = channel.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
        work = channel.isend(tensor)
        _expect(f"{case}, from the pool into out", channel.recv(out=torch.empty_like(sent)), sent)
        work.wait()


def _maker(leads: bool, device: torch.device) -> _Make:
    generator = torch.Generator().manual_seed(int(leads))

    def make(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        limit = 2 if dtype == torch.bool else 256
        data = torch.randint(limit, (size,), dtype=torch.uint8, generator=generator)
        return (data.view(dtype) if size else data.to(dtype)).reshape(shape).to(device)

    return make


def _test(rank: Rank) -> None:
    """Sends and checks every case, without and with checksums, and says which route they took."""
    warnings.filterwarnings("ignore", ".*does not fit the pool")  # One case is meant not to.
    transports = []
    for verify in (False, True):
        with connect(
            rank.peer,
            name="selftest",
            transport=rank.arguments.transport,
            timeout=STEP_SECONDS,
            pool_bytes=_POOL_BYTES,
            verify=verify,
        ) as channel:
            our_cases = _cases(_maker(rank.leads, rank.device))
            their_cases = _cases(_maker(not rank.leads, rank.device))
            for (case, ours), (_, theirs) in zip(our_cases, their_cases, strict=True):
                _exchange(channel, case, ours, theirs)
                if rank.leads:
                    print(f"ok  {case}{', with verify' if verify else ''}", flush=True)
            transports.append(channel.transport)
    plain, verified = transports
    if rank.leads:
        print(f"transport: {plain!r}", flush=True)
    if rank.leads and verified.cuda != plain.cuda:
        print(f"CUDA tensors with verify: {verified.cuda}", flush=True)


def run(arguments: argparse.Namespace) -> int:
    status = run_on_two_ranks(_test, arguments)
    print("selftest failed" if status else "selftest passed")
    return status
