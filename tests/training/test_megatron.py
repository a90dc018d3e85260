import json
import os
import re
import sys
import types
from pathlib import Path

import pytest

import shm_tensor
from support.commands import ROOT, python, torchrun
from support.megatron_versions import LATEST, NEWEST, megatron_path

EXAMPLE = ROOT / "examples" / "megatron_gpt"
MICROBATCHES = 8


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.12.3", NEWEST, LATEST])
def test_every_schedule_gives_the_loss_and_gradients_of_one_unsplit_model(version, tmp_path):
    path = os.pathsep.join(map(str, [megatron_path(version), EXAMPLE, ROOT / "tests"]))
    script, output = Path(__file__).with_name("megatron_scenarios.py"), tmp_path / "results.json"
    python(script, output, PYTHONPATH=path, seconds=560)
    results = json.loads(output.read_text())

    assert [len(ranks[0]) for ranks in results.values()] == [12, 12, 2, 2]
    for layout, ranks in results.items():
        stages = int(layout[0])
        pipelines = len(ranks) // stages
        for scenario in ranks[0]:
            reports = [rank[scenario] for rank in ranks]
            where = f"{layout}: {scenario}: {reports}"
            trains = "forward only" not in scenario
            assert sum(report["losses"] for report in reports) == MICROBATCHES * pipelines, where
            for report in reports:
                assert report["losses_equal"] and not report["wrong_gradients"], where
                assert not report["wrong_labels"], where
                assert (report["gradients"] > 0) == trains, where
            hops = stages * (2 if "interleaved" in scenario else 1) - 1
            per_hop = MICROBATCHES * (1 + trains) * (1 + ("variable" in scenario))
            assert sum(report["sent"] for report in reports) == hops * per_hop * pipelines, where


PRETRAIN = """
    --pipeline-model-parallel-size 2 --num-layers 4 --hidden-size 32 --num-attention-heads 4
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8
    --train-iters 8 --lr 0.01 --clip-grad 0 --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 32 --mock-data --num-workers 0
    --log-interval 1 --eval-interval 3 --eval-iters 1 --no-one-logger
    --distributed-backend gloo --transformer-impl local --use-cpu-initialization
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion
"""


@pytest.mark.slow
def test_megatrons_training_loop_saves_and_resumes_with_the_losses_that_gloo_gives(tmp_path):
    def pretrain(*launcher, more=()):
        result = torchrun(
            2,
            *launcher,
            Path(__file__).with_name("megatron_pretrain.py"),
            *PRETRAIN.split(),
            *more,
            PYTHONPATH=os.pathsep.join(map(str, [megatron_path(LATEST), ROOT / "tests"])),
            TORCH_COMPILE_DISABLE="1",
        )
        assert ("pipeline hop 0 <-> 1 uses shm" in result.stderr) == bool(launcher)
        assert "shm_tensor.megatron:" not in result.stderr
        return re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", result.stdout)

    on_gloo = pretrain()
    assert len(on_gloo) == 8 and float(on_gloo[-1][1]) < float(on_gloo[0][1])
    launcher = ["-m", "shm_tensor.megatron", "--verify"]
    saving = ["--save", tmp_path, "--load", tmp_path, "--save-interval=4", "--exit-interval=4"]
    assert pretrain(*launcher, more=saving) == on_gloo[:4]
    assert pretrain(*launcher, more=saving) == on_gloo[4:]


def test_the_launcher_passes_arguments_on_and_checks_the_scripts_own_init(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import sys, torch\nprint(__name__, sys.argv[1:], flush=True)\n"
        "torch.distributed.init_process_group('gloo', world_size=8, rank=0)\n"
    )
    launch = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    launch["PYTHONPATH"] = str(megatron_path(NEWEST))
    result = python("-m", "shm_tensor.megatron", script, "--help", "a b", check=False, **launch)
    assert "__main__ ['--help', 'a b']" in result.stdout
    assert result.returncode == 1 and "WORLD_SIZE=2" in result.stderr


def test_an_unknown_signature_is_refused_by_name_and_nothing_is_replaced(monkeypatch):
    module = types.ModuleType("p2p_communication")
    module._p2p_ops = module._batched_p2p_ops = original = shm_tensor.megatron.p2p._p2p_ops
    module._communicate_shapes = lambda tensor_send_next, novelty: None
    monkeypatch.setitem(sys.modules, shm_tensor.megatron.p2p.MODULE, module)
    with pytest.raises(shm_tensor.ShmTensorError, match=r"_communicate_shapes .*novelty"):
        shm_tensor.megatron.enable()
    assert module._batched_p2p_ops is original


def test_a_missing_megatron_and_a_bad_option_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(shm_tensor.ShmTensorError, match="Install megatron-core"):
        shm_tensor.megatron.enable()
    with pytest.raises(ValueError, match="transport must be"):
        shm_tensor.megatron.enable(transport="nccl")
