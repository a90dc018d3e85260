"""Records, the greeting of another protocol, and the programs of an earlier manual."""

import json
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

import shm_tensor
from shm_tensor.cli import main
from support.commands import torchrun
from support.megatron_versions import NEWEST, megatron_path

SAMPLES = Path(__file__).with_name("samples")


def test_records_1_are_explained(tmp_path, capsys):
    folder = shutil.copytree(SAMPLES / "records-1", tmp_path / "traces")
    assert main(["explain", str(folder), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ranks"], report["findings"][0]["kind"]) == (2, "cycle")
    labels = {wait["label"] for wait in report["findings"][0]["waits"]}
    assert labels == {"backward microbatch 0", "forward microbatch 1"}


def test_a_rank_of_an_earlier_protocol_is_refused_by_name_and_told_ours():
    store, keys = dist.HashStore(), json.loads((SAMPLES / "store-of-0.2.0.json").read_bytes())
    for key, value in keys.items():
        store.set(key, value)
    with pytest.raises(shm_tensor.ShmTensorError, match="the peer speaks protocol 3 and this rank"):
        shm_tensor.connect(0, store=store, rank=1, timeout=30)
    [theirs] = (json.loads(value) for key, value in keys.items() if "hello" in key)
    echo = f"shm_tensor/{keys['shm_tensor']}/{theirs['nonce']}/echo"
    assert store.check([echo]) and json.loads(store.get(echo))["version"] > 3


def test_a_rank_of_protocol_1_is_let_through_to_that_refusal(tmp_path):
    """Its init_distributed first waits until these two keys show every rank."""
    (script := tmp_path / "program.py").write_text(
        "import shm_tensor, torch.distributed as dist\n"
        "from shm_tensor._checks.launch.stores import innermost\n"
        "shm_tensor.init_distributed('gloo'); dist.barrier()\n"
        "store = innermost(dist.distributed_c10d._get_default_store())\n"
        "assert store.add('shm_tensor/roll_call/2/n', 0) == 2\n"
        "assert sorted(store.get('shm_tensor/roll_call/2/names').split()) == [b'0', b'1']\n"
        "dist.destroy_process_group(); print('finished')\n"
    )
    assert torchrun(2, script, cwd=tmp_path).stdout.count("finished") == 2


@pytest.mark.slow
@pytest.mark.parametrize("program", sorted(SAMPLES.glob("manual-of-*/*.py")), ids=lambda p: p.stem)
def test_a_program_from_an_earlier_manual_runs(program, tmp_path):
    # Without the end of the group, plain gloo at times aborts the exit.
    ending = "import torch; torch.distributed.destroy_process_group(); print('finished')"
    (script := tmp_path / "program.py").write_text(f"{program.read_text()}\n{ending}\n")
    result = torchrun(2, script, cwd=tmp_path, PYTHONPATH=str(megatron_path(NEWEST)))
    assert result.stdout.count("finished") == 2
