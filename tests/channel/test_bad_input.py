import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.ranks import run_ranks


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


UNSENDABLE = {
    "sparse tensor. Use to_dense": lambda: torch.eye(2).to_sparse(),
    "sparse": lambda: torch.eye(2).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
    "meta": lambda: torch.empty(2, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "a nested": lambda: torch.nested.nested_tensor([torch.ones(1, 2)], layout=torch.jagged),
    "wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
    "freed": freed,
    "must be a tensor, not list": lambda: [1.0],
}


@pytest.mark.filterwarnings("ignore")
def test_bad_calls_are_refused_with_the_reason_and_lose_nothing():
    def body(rank):
        with rank.connect() as channel:
            channel.send(torch.ones(3))
            for reason, make in UNSENDABLE.items():
                for call in (channel.send, channel.isend, lambda out: channel.recv(out=out)):
                    with pytest.raises(TypeError, match=reason):
                        call(make())
            for error, reason, call in [
                (ValueError, "tag must be from 0", lambda: channel.send(torch.ones(1), -1)),
                (ValueError, "tag must be from 0", lambda: channel.try_recv(2**63)),
                (TypeError, "tag must be an integer, not str", lambda: channel.recv("0")),
                (ValueError, "timeout", lambda: channel.recv(timeout=-1)),
                (ValueError, "timeout", lambda: channel.recv(timeout=float("nan"))),
                (ValueError, "timeout", lambda: channel.recv(timeout="5")),
                (ValueError, "expanded", lambda: channel.recv(out=torch.ones(1).expand(3))),
                (ValueError, "64 dimensions", lambda: channel.send(torch.ones([1] * 65))),
                (ValueError, "1 TiB", lambda: channel.send(torch.ones(1).expand(2**40))),
                (ValueError, "negative", lambda: channel.empty((-1,))),
                (TypeError, "meta", lambda: channel.empty((1,), device="meta")),
            ]:
                with pytest.raises(error, match=reason):
                    call()
            assert channel.recv().tolist() == [1, 1, 1]
            rank.meet()
            assert channel.stats()["messages_sent"] == 1

    run_ranks(body)


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"peer": 0}, ValueError, "itself"),
        ({"peer": -1}, ValueError, "peer must be 0 or more"),
        ({"peer": "1"}, TypeError, "peer must be an integer"),
        ({"transport": "tcp"}, ValueError, "auto, shm, rdma, distributed"),
        ({"pool_bytes": 0}, ValueError, "pool_bytes"),
        ({"pool_bytes": "1GB"}, TypeError, "pool_bytes must be an integer"),
        ({"backlog_bytes": -1}, ValueError, "backlog_bytes"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("inf")}, ValueError, "finite"),
        ({"name": 3}, TypeError, "name"),
        ({"store": None}, shm_tensor.ShmTensorError, "init_process_group"),
    ],
)
def test_bad_arguments_of_connect_are_named(options, error, reason):
    with pytest.raises(error, match=reason):
        shm_tensor.connect(**{"peer": 1, "rank": 0, "store": dist.HashStore(), **options})
