"""Which backend serves which device. NCCL is stood in for, so this shows only what reaches it."""

import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shm_tensor
from shm_tensor._backend.collectives import create_nccl
from shm_tensor._native.extension import _C
from support.commands import ROOT
from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("config", "ours"),
    [
        ("shm_tensor", ["cpu", "cuda"]),
        ("cpu:shm_tensor", ["cpu"]),
        ("cpu:gloo,cuda:shm_tensor", ["cuda"]),
        ("cpu:shm_tensor,cuda:gloo", ["cpu"]),
    ],
)
def test_a_backend_string_means_what_it_says(config, ours):
    def body(rank):
        rank.init_process_group(config)
        world, value = dist.group.WORLD, torch.tensor(rank.number + 1)
        dist.recv(value, 0) if rank.number else dist.send(value, 1)
        dist.all_reduce(value)
        served = [
            d.type for d in world._device_types if isinstance(world._get_backend(d), _C.Backend)
        ]
        return value.item(), dist.get_backend(), sorted(served), len(shm_tensor.channels())

    assert run_ranks(body) == [(2, config, ours, int("cpu" in ours))] * 2


def test_nccl_is_made_only_for_a_group_whose_cuda_backend_we_are():
    def body(rank):
        with mock.patch("shm_tensor._backend.collectives.create_nccl", return_value=None) as create:
            rank.init_process_group("cpu:shm_tensor,cuda:gloo")
            assert create.call_count == 0
            dist.new_group(backend="cpu:gloo,cuda:shm_tensor", pg_options=(options := object()))
            assert create.call_count == 1 and create.call_args.args[1] is options

    run_ranks(body, 1)


class StandInNccl:
    class Options:
        is_high_priority_stream = False

    def __init__(self, store, rank, size, options):
        self.place, self.options = (rank, size), options


@pytest.mark.parametrize("is_given", [False, True])
def test_nccl_gets_the_options_of_the_group(is_given):
    given = StandInNccl.Options()
    given.is_high_priority_stream = True
    group = SimpleNamespace(
        store=dist.HashStore(),
        group_rank=1,
        group_size=2,
        global_ranks_in_group=[4, 6],
        group_id="7",
        timeout=timedelta(seconds=5),
    )
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        mock.patch.object(dist, "ProcessGroupNCCL", StandInNccl, create=True),
    ):
        nccl = create_nccl(group, given if is_given else None)
    assert nccl.place == (1, 2)
    assert nccl.options.is_high_priority_stream == is_given
    assert (nccl.options.global_ranks_in_group, nccl.options.group_name) == ([4, 6], "7")
    assert nccl.options._timeout == group.timeout


def test_coalescing_reaches_the_gpus_backend_and_cpu_tensors_do_not():
    def body(rank):
        # Gloo has no coalescing and says so, which shows that it was asked.
        for_gpus = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
        with mock.patch("shm_tensor._backend.collectives.create_nccl", return_value=for_gpus):
            rank.init_process_group("shm_tensor")
        group = dist.group.WORLD
        backend = group._get_backend(torch.device("cuda"))
        with pytest.raises(RuntimeError, match="gloo does not implement startCoalescing"):
            group._start_coalescing(torch.device("cuda"))
        group.allreduce([torch.ones(1)]).wait()
        return [b._get_sequence_number_for_group() for b in (backend.group.gloo, for_gpus)]

    assert run_ranks(body, 1) == [[1, 0]]


def test_coalesced_sends_and_receives_are_waited_for_as_one():
    def body(rank):
        rank.init_process_group("shm_tensor")
        outs = torch.zeros(3)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            for tag, out in enumerate(outs.split(1)):
                dist.irecv(out, rank.peer, tag=tag)
                dist.isend(torch.tensor([rank.number + tag + 1.0]), rank.peer, tag=tag)
        manager.wait()
        result = outs.tolist()
        dist.barrier()
        return result

    assert run_ranks(body) == [[2, 3, 4], [1, 2, 3]]


LEFT = {
    "supportsCoalescing",  # batch_isend_irecv would give one Work, and not one for each operation.
    *("setGroupUid", "getBoundDeviceId", "setBoundDeviceId"),  # NCCL is told in other ways.
    *("supportsShrinking", "shrink"),  # These and the next change a live group's ranks.
    *("supportsReconfigure", "get_reconfigure_handle", "reconfigure"),
    "clone",  # Of Options.
}


def test_each_method_of_this_torchs_backend_is_served_or_known_to_be_left():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/Backend.hpp"
    declared = set(re.findall(r"virtual [^;{(~]*?(\w+)\(", header.read_text()))
    binding = "".join(path.read_text() for path in (ROOT / "csrc/c10d").glob("*backend.h"))
    served = set(re.findall(r"X\((\w+)\)|^  [\w: ]+ (\w+)\(", binding, re.MULTILINE))
    assert {"allreduce", "send"} <= declared
    assert declared - {name for names in served for name in names} <= LEFT
