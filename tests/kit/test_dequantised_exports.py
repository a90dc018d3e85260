"""check-export on a quantised source, whose export has plain weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shm_tensor.cli import main

FP8, U8, I32, F32 = torch.float8_e4m3fn, torch.uint8, torch.int32, torch.float32
PLAIN = {"up.weight": (torch.bfloat16, 16, 64)}
OTHER = {"up.bias": (F32, 16), "norm.scale": (F32, 16)}
# The quantization_config, the quantised weight, its scales, and the plain weight.
FORMATS = {
    "fp8": ({}, {"up.weight": (FP8, 16, 64)}, {"up.weight_scale_inv": (F32, 1, 1)}, PLAIN),
    "fp8 with scales for inputs and cache": (
        {},
        {"attn.q.weight": (FP8, 16, 64)},
        {f"attn.{name}_scale": (F32,) for name in ("q.weight", "q.input", "k", "v")},
        {"attn.q.weight": (F32, 16, 64)},
    ),
    "int8": ({}, {"up.weight": (torch.int8, 16, 64)}, {"up.SCB": (F32, 16)}, PLAIN),
    "mxfp4": (
        {},
        {"up_blocks": (U8, 2, 8, 1, 16)},
        {"up_scales": (U8, 2, 8, 1)},
        {"up": (torch.bfloat16, 2, 32, 8)},
    ),
    "nvfp4": (
        {},
        {"up.weight": (U8, 16, 32)},
        {"up.weight_scale": (FP8, 16, 4), "up.weight_scale_2": (F32,)},
        PLAIN,
    ),
    "gptq": (
        {"bits": 8},
        {"up.qweight": (I32, 16, 16)},
        {"up.scales": (F32, 1, 16), "up.qzeros": (I32, 1, 4), "up.g_idx": (I32, 64)},
        PLAIN,
    ),
    "awq": ({"bits": 4}, {"up.qweight": (I32, 64, 2)}, {"up.scales": (F32, 1, 16)}, PLAIN),
    "compressed-tensors": (
        {"config_groups": {"0": {"weights": {"num_bits": 4}}}},
        {"up.weight_packed": (I32, 16, 8)},
        {"up.weight_scale": (F32, 16, 1), "up.weight_shape": (torch.int64, 2)},
        PLAIN,
    ),
    "bitsandbytes": (
        {"load_in_4bit": True},
        {"up.weight": (U8, 512, 1)},
        {"up.weight.absmax": (F32, 16), "up.weight.quant_state.bitsandbytes__nf4": (U8, 80)},
        PLAIN,
    ),
}
pytestmark = pytest.mark.parametrize("method", FORMATS)


@pytest.fixture
def failures(method, tmp_path, capsys):
    """Returns a function that checks an export of these tensors, and returns its failures."""
    settings, weight, scales, _ = FORMATS[method]
    config = {"quantization_config": {"quant_method": method, **settings}}

    def write(name, tensors, config):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        values = {n: torch.zeros(shape, dtype=dtype) for n, (dtype, *shape) in tensors.items()}
        save_file(values, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def failures(tensors, keeps_config=False):
        source = write("source", weight | scales | OTHER, config)
        export = write("export", tensors, config if keeps_config else {"model_type": "llama"})
        status = main(["check-export", source, export, "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        found = {(f["kind"], f["name"]) for f in findings if f["level"] != "note"}
        assert status == bool(found)
        return found

    return failures


def test_a_whole_export_passes(method, failures):
    _, weight, scales, plain = FORMATS[method]
    assert failures(plain | OTHER) == set()
    assert failures(weight | scales | OTHER, keeps_config=True) == set()


def test_a_lost_weight_fails(method, failures):
    _, weight, scales, plain = FORMATS[method]
    assert failures(OTHER) == {("missing", name) for name in weight | scales}
    assert failures(plain) == {("missing", name) for name in OTHER}


def test_half_of_a_weight_fails(method, failures):
    ((name, (dtype, *outer, columns)),) = FORMATS[method][3].items()
    assert failures({name: (dtype, *outer, columns // 2)} | OTHER) == {("reshaped", name)}


def test_a_weight_that_stays_quantised_needs_its_scales(method, failures):
    _, weight, scales, _ = FORMATS[method]
    assert failures(weight | OTHER) == {("missing", name) for name in scales}


def test_a_config_that_still_asks_for_scales_fails(method, failures):
    assert failures(FORMATS[method][3] | OTHER, keeps_config=True) == {("config", "config.json")}
