"""Failures that Megatron users report, each provoked with the real packages and then caught."""

import json
import shutil

import pytest
from kit.processes import HERE, assert_all_say, ranks, run_together, torchrun

from backend.support import ROOT, run
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, with_torch
from support.megatron_versions import NEWEST, installed, megatron_path

LAUNCH, CHECKPOINT = HERE / "launch_job.py", HERE / "checkpoint_job.py"
DUPLICATE = "item.index.fqn not in md"
MISSING_ONE = "_write_item() missing 1 required positional argument: 'serialization_format'"
MISSING_TWO = "_write_item() missing 2 required positional arguments"

# NCCL needs a GPU, so the group is torch's fake one. The code that fails is the real torch's.
NOCOLOR_SPLIT = """
import functools, types
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=2)
split = functools.partial(dist.ProcessGroupNCCL.perform_nocolor_split, None)
nccl = types.SimpleNamespace(perform_nocolor_split=split)
dist.distributed_c10d._get_split_source = lambda group: nccl
dist.new_group([0, 1])
"""
# Bridge as a whole needs a GPU stack. The module that writes its exports needs only torch.
BRIDGE_EXPORT = """
import json, pathlib, runpy, sys, torch
from safetensors.torch import save_file

source = pathlib.Path("source")
source.mkdir()
places = {}
for layer in (0, 1):
    file = f"model-0000{layer + 1}-of-00002.safetensors"
    names = [f"layers.{layer}.q_proj.weight", f"layers.{layer}.rotary_emb.inv_freq"]
    save_file({name: torch.ones(2) for name in names}, source / file)
    places.update(dict.fromkeys(names, file))
(source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
writer = runpy.run_path(sys.argv[1])["SafeTensorsStateSource"](source)
for folder, strict in (("strict", True), ("lenient", False)):
    weights = ((name, torch.ones(2)) for name in places if name.endswith("weight"))
    writer.save_generator(weights, folder, strict=strict)
"""
RESAVE_DISTILGPT2 = """
import os, huggingface_hub, transformers

files = ["config.json", "model.safetensors"]
snapshot = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
os.symlink(snapshot, "source")
model = transformers.AutoModelForCausalLM.from_pretrained("source")
model.half().save_pretrained("export", max_shard_size="50MB")
"""


@pytest.fixture(scope="module")
def kit():
    """Returns the folder of the unbuilt package, which suits any torch."""
    return ROOT / "python"


@pytest.fixture
def checkpoint_job(kit, tmp_path):
    def start(torch, megatron, *steps):
        folders = [kit, megatron_path(megatron), installed("psutil==7.2.2")]
        if megatron == "0.8.0":
            folders.append(installed("setuptools==65.5.0"))  # For pkg_resources.
        command = [with_torch(torch).python, CHECKPOINT, tmp_path, *steps]
        return run_together(command, ranks(2, PYTHONPATH=":".join(map(str, folders))))

    return start


@pytest.mark.parametrize(
    ("torch", "megatron", "error", "changes", "ways"),
    [
        ("2.4.0", "0.8.0", DUPLICATE, 1, ["sync", "forked"]),
        (CPU_TORCH, "0.8.0", DUPLICATE, 2, ["sync", "forked"]),
        ("2.8.0", "0.11.0", MISSING_TWO, 1, ["sync", "forked"]),
        ("2.8.0", "0.12.3", MISSING_ONE, 1, ["sync", "forked", "spawned"]),
        (CUDA_13_TORCH, "0.12.3", MISSING_ONE, 1, ["sync", "forked", "spawned"]),
    ],
)
def test_a_failing_save_is_cured_and_loads_in_the_newest_megatron(
    row, checkpoint_job, tmp_path, torch, megatron, error, changes, ways
):
    row(f"`patch_checkpointing()` cures megatron-core {megatron}", with_torch(torch))
    unpatched = checkpoint_job(torch, megatron, "sync")
    assert_all_say(unpatched[:1], error, succeed=False)
    shutil.rmtree(tmp_path / "sync")
    loads = [f"load-{way}" for way in ways]
    assert_all_say(checkpoint_job(torch, megatron, "patch", *ways, *loads), f"{changes} changes")
    assert_all_say(checkpoint_job(CPU_TORCH, NEWEST, *loads), "")


@pytest.mark.parametrize(("torch", "megatron"), [("2.4.0", "0.11.0"), (CPU_TORCH, "0.14.0")])
def test_a_healthy_pair_is_left_alone(row, checkpoint_job, torch, megatron):
    row(f"`patch_checkpointing()` leaves megatron-core {megatron} alone", with_torch(torch))
    assert_all_say(checkpoint_job(torch, megatron, "patch", "sync", "load-sync"), "0 changes")


@pytest.mark.parametrize("torch", ["2.4.0", "2.8.0", CUDA_13_TORCH])
def test_checked_launches_form_a_group_or_name_who_is_missing(row, kit, torch):
    row("`init_distributed()`", with_torch(torch))
    python = with_torch(torch).python
    assert_all_say([torchrun(LAUNCH, "hooked", python=python, PYTHONPATH=kit)], "1 of 2 summed 3")
    command = [python, LAUNCH, "checked"]
    assert_all_say(run_together(command, ranks(2, PYTHONPATH=kit)), "of 2 summed 3")
    alone = run_together([*command, '{"timeout": 2}'], ranks(3, present=[0], PYTHONPATH=kit))
    assert_all_say(alone, "missing ranks 1-2 in a world of 3", succeed=False)


def test_the_socket_timeout_gets_its_cause(row, kit):
    row("`world_size=8` with 2 processes", with_torch("2.4.0"))
    for way, text in (("stock", "Socket Timeout"), ("hooked", "=8 contradicts WORLD_SIZE=2")):
        arguments = (LAUNCH, way, '{"world_size": 8, "timeout": 5}')
        outcome = torchrun(*arguments, python=with_torch("2.4.0").python, PYTHONPATH=kit)
        assert_all_say([outcome], text, succeed=False)


def test_the_rank_behind_the_nocolor_split_error_is_refused(row, kit):
    row("rank 3 in a world of 2 (NCCL is a stand-in)", with_torch("2.4.0"))
    python, bad_rank = with_torch("2.4.0").python, ranks(2, present=[3], PYTHONPATH=kit)
    stock = run_together([python, "-c", NOCOLOR_SPLIT], bad_rank)
    assert_all_say(stock, "perform_nocolor_split(): incompatible function arguments", succeed=False)
    checked = run_together([python, LAUNCH, "checked"], bad_rank)
    assert_all_say(checked, "RANK=3 is outside the world: WORLD_SIZE=2", succeed=False)


@pytest.fixture
def exporter(new_venv):
    venv = new_venv(CPU_TORCH)
    venv.pip("install", "safetensors")
    return venv


@pytest.fixture
def check_export(kit, exporter, tmp_path):
    def check(export, status):
        command = (exporter.python, "-m", "shm_tensor", "check-export", "source", export, "--json")
        report = run(*command, env={"PYTHONPATH": kit}, cwd=tmp_path, status=status)
        return {
            (finding["level"], finding["kind"]) for finding in json.loads(report.stdout)["findings"]
        }

    return check


def test_the_export_that_megatron_bridge_leaves_empty_fails(row, exporter, check_export, tmp_path):
    row("`check-export` on Megatron Bridge 0.3.1's exports", exporter)
    writer = installed("megatron-bridge==0.3.1") / "megatron/bridge/models/hf_pretrained/state.py"
    log = run(exporter.python, "-c", BRIDGE_EXPORT, writer, cwd=tmp_path)
    assert "4 tensors from the original checkpoint were not written" in log.text
    assert {("failure", "empty"), ("failure", "missing")} <= check_export("strict", status=1)
    assert check_export("lenient", status=0) == {("note", "derived"), ("note", "dangling")}


def test_distilgpt2_passes_until_its_export_is_damaged(row, exporter, check_export, tmp_path):
    row("`check-export` on distilgpt2", exporter)
    exporter.pip("install", "transformers")
    exporter.execute(RESAVE_DISTILGPT2, cwd=tmp_path)
    assert check_export("export", status=0) == {("note", "derived"), ("note", "dtype")}
    first, *_, last = sorted(tmp_path.glob("export/*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    assert {("failure", "truncated"), ("failure", "missing")} <= check_export("export", status=1)
    first.unlink()
    assert {("failure", "absent"), ("failure", "dangling")} <= check_export("export", status=1)
