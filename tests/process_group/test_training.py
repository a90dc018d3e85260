"""Torch's own parallelisms train to the same weights on gloo and on ours, bit for bit."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import shm_tensor
from support.ranks import run_ranks

STEPS = 200
# For each schedule, the stages of each of two ranks.
PLACES = {
    "ScheduleGPipe": ([0], [1]),
    "Schedule1F1B": ([0], [1]),
    "ScheduleLoopedBFS": ([0, 2], [1, 3]),
    "ScheduleInterleaved1F1B": ([0, 2], [1, 3]),
    "ScheduleInterleavedZeroBubble": ([0, 2], [1, 3]),
    "ScheduleZBVZeroBubble": ([0, 3], [1, 2]),
    "ScheduleDualPipeV": ([0, 3], [1, 2]),
}
SCHEDULES = [name for name in pipelining.__all__ if name.startswith("Schedule")]


def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())


def train(model, step, steps=STEPS):
    """Returns the weights, after checking that they moved."""
    start = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        step(torch.randn(8, 8), torch.randn(8, 8))
        optimizer.step()
    dist.barrier()
    end = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert end != start
    return end


def messages_sent():
    return sum(channel.stats()["messages_sent"] for channel in shm_tensor.channels())


def keep_works_for_gloo():
    """Torch 2.4's schedules drop their sends' Work, and gloo then hangs."""
    batch, kept = dist.batch_isend_irecv, []

    def keeping(operations):
        kept.extend(works := batch(operations))
        return works

    if dist.get_backend() == "gloo":
        mock.patch.object(dist, "batch_isend_irecv", keeping).start()


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_pipelining_schedule(beside_gloo, name):
    def body(rank):
        keep_works_for_gloo()
        own, count = PLACES[name][rank.number], 2 * len(PLACES[name][0])
        layers = torch.nn.ModuleList(map(layer, own))
        # Newer torch finds the shapes by itself.
        example = {"input_args": torch.zeros(2, 8)} if torch.__version__ < "2.6" else {}
        stages = [
            pipelining.PipelineStage(module, index, count, torch.device("cpu"), **example)
            for module, index in zip(layers, own, strict=True)
        ]
        kind = getattr(pipelining, name)
        schedule = kind(stages if count > 2 else stages[0], 4, loss_fn=torch.nn.MSELoss())

        def step(inputs, target):
            labels = {"target": target} if count - 1 in own else {}
            schedule.step(*[inputs] * (0 in own), **labels)

        weights = train(layers, step)
        assert dist.get_backend() == "gloo" or messages_sent() >= 4 * STEPS
        return weights

    if name == "ScheduleZBVZeroBubble" and torch.__version__ < "2.9":
        # There a rank sends to itself, which gloo cannot.
        run_ranks(lambda rank: (rank.init_process_group("shm_tensor"), body(rank)), seconds=200)
    else:
        beside_gloo(body, seconds=200)


def test_ddp(beside_gloo):
    def body(rank):
        model = DistributedDataParallel(layer(rank.number), bucket_cap_mb=0)
        return train(model, lambda x, y: (model(x) - y).square().mean().backward())

    first, second = beside_gloo(body)
    assert first == second


def test_a_device_mesh_of_pipeline_stages_and_replicas(beside_gloo):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "data"))
        hop, stage = mesh.get_group("pipeline"), mesh.get_local_rank("pipeline")
        peer = dist.get_global_rank(hop, 1 - stage)
        model = DistributedDataParallel(layer(rank.number), process_group=mesh.get_group("data"))

        def step(x, y):
            if stage == 0:
                dist.send((hidden := model(x)).detach(), peer, hop)
                dist.recv(y, peer, hop)
                hidden.backward(y)
            else:
                dist.recv(x, peer, hop)
                (model(x.requires_grad_()) - y).square().mean().backward()
                dist.send(x.grad, peer, hop)

        weights = train(model, step)
        assert dist.get_backend() == "gloo" or messages_sent() == STEPS
        return weights

    weights = beside_gloo(body, 4)
    assert weights[0] == weights[1] != weights[2] == weights[3]
