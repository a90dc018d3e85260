"""The Megatron hook with CUDA tensors."""

import importlib.util
import json
import os
import re

from support.commands import ROOT, python, torchrun
from support.gpu import needs_gpu
from support.megatron_versions import NEWEST, megatron_path

pytestmark = needs_gpu
EXAMPLE = ROOT / "examples" / "megatron_gpt"


def environment():
    megatron = [] if importlib.util.find_spec("megatron") else [megatron_path(NEWEST)]
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), *megatron, EXAMPLE, ROOT / "tests"]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "TORCH_COMPILE_DISABLE": "1",
    }


def test_a_pipeline_gives_the_loss_and_gradients_of_one_unsplit_model(tmp_path):
    script, output = ROOT / "tests/training/megatron_scenarios.py", tmp_path / "results.json"
    python(script, output, "--few", **environment())
    (ranks,) = json.loads(output.read_text()).values()
    reports = [report for rank in ranks for report in rank.values()]
    assert len(reports) == 4 and sum(report["losses"] for report in reports) == 16
    for report in reports:
        assert report["losses_equal"] and not report["wrong_gradients"], report
        assert report["gradients"] > 0 and report["sent"] >= 8


def test_the_example_trains_and_logs_its_route():
    result = torchrun(2, "-m", "shm_tensor.megatron", EXAMPLE / "train.py", **environment())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 4
    for hop in ("0 -> 1", "1 -> 0"):
        assert f"pipeline hop {hop} sends CUDA tensors by ipc" in result.stderr
