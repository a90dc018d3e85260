import pytest
import torch
import torch.distributed as dist

import shm_tensor
from support.ranks import run_ranks
from support.tensors import DEVICES


def messages_sent():
    return sum(channel.stats()["messages_sent"] for channel in shm_tensor.channels())


@pytest.mark.parametrize("device", DEVICES)
def test_point_to_point_calls_go_through_channels(device):
    def body(rank):
        rank.init_process_group("shm_tensor")
        assert dist.get_backend() == "shm_tensor"
        before, after = (rank.number - 1) % 3, (rank.number + 1) % 3
        ours, theirs = (torch.full((2, 3), n + 1j, device=device) for n in (rank.number, before))
        outs = [torch.zeros(2, 3, dtype=torch.complex64, device=device) for _ in range(4)]

        sends = [dist.isend(tag * ours, after, tag=tag) for tag in (1, 2)]
        dist.irecv(outs[1], before, tag=2).wait()
        assert dist.recv(outs[0], before, tag=1) == before
        assert all(work.wait() for work in sends)
        operations = [
            dist.P2POp(dist.irecv, outs[2], before),
            dist.P2POp(dist.isend, 3 * ours, after),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        dist.send(4 * ours, after, tag=3)
        assert dist.recv(outs[3], tag=3) == before

        for factor, out in enumerate(outs, 1):
            assert torch.equal(out, factor * theirs)
        assert messages_sent() == 4
        dist.barrier()
        dist.destroy_process_group()

    run_ranks(body, 3)


def test_collectives_are_delegated():
    def body(rank):
        rank.init_process_group("shm_tensor")
        total, root = torch.tensor([rank.number + 1.0]), torch.tensor([rank.number])
        dist.all_reduce(total)
        dist.broadcast(root, 1)
        gathered, swapped, objects = torch.zeros(2), torch.zeros(2), [None, None]
        dist.all_gather(list(gathered.chunk(2)), torch.tensor([float(rank.number)]))
        dist.all_to_all_single(swapped, torch.tensor([0.0, 10.0]) + rank.number)
        dist.all_gather_object(objects, f"rank {rank.number}")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[2.0 * rank.number]])).sum().backward()
        dist.barrier()
        assert swapped.tolist() == [10 * rank.number, 10 * rank.number + 1]
        assert messages_sent() == 0
        return (
            total.item(),
            root.item(),
            gathered.tolist(),
            objects,
            model.module.weight.grad.item(),
        )

    assert run_ranks(body) == [(3, 1, [0, 1], ["rank 0", "rank 1"], 1)] * 2


@pytest.mark.parametrize("default", ["gloo", "cpu:gloo", "shm_tensor"])
def test_a_subgroup_works_beside_any_default_backend(default):
    def body(rank):
        rank.init_process_group(default)
        group = dist.new_group([1, 2], backend="shm_tensor")
        tensor = torch.tensor([rank.number])
        if rank.number > 0:
            dist.send(tensor, 3 - rank.number, group)
            dist.recv(tensor, 3 - rank.number, group)
            assert len(shm_tensor.channels()) == messages_sent() == 1
            with pytest.raises(ValueError, match="contiguous"):
                dist.recv(torch.empty(2, 2).t(), 3 - rank.number, group)
        dist.barrier()
        dist.destroy_process_group()
        return tensor.item()

    assert run_ranks(body, 3) == [0, 2, 1]


def test_thousands_of_collectives_and_ddp_steps_do_not_deadlock():
    def body(rank):
        rank.init_process_group("shm_tensor", seconds=20)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(5000):
            dist.all_reduce(torch.ones(4))
            if step % 5 == 0:
                model(torch.ones(1, 2)).sum().backward()
        return model.module.bias.grad.tolist()

    assert run_ranks(body) == [[1000, 1000]] * 2
