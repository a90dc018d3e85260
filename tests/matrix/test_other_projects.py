"""Other people's code, fetched from the package index and built or checked unmodified."""

import json
import os

import pytest

from backend.standins import write_script
from backend.support import EXAMPLES, cli, only
from matrix.binaries import gpu_code_in
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, sdist


@pytest.fixture
def install(row, cuda_13, tmp_path):
    def build_and_install(requirement, venv, *settings):
        cuda = ", with CUDA" if "-Ctorch.cuda=on" in settings else ""
        row(f"`torch-ext-build wheel` on the sdist of {requirement}{cuda}", venv)
        source = sdist(requirement, cuda_13)
        log = cli("wheel", source, "-o", tmp_path, venv.setting, *settings, env=cuda_13)
        venv.pip("install", "--no-deps", only(tmp_path, "*.whl"))
        return log.stderr

    return build_and_install


def test_torch_scatter_on_the_old_abi(install, new_venv):
    venv = new_venv("2.4.0")
    install("torch-scatter==2.1.2", venv, "-Ctorch.cuda=off")
    code = """import torch, torch_scatter
print(torch_scatter.scatter_max(torch.tensor([1, 5, 3]), torch.tensor([0, 0, 1]))[0].tolist())"""
    assert venv.execute(code).stdout == "[5, 3]\n"
    report = json.loads(
        cli(
            "check", "--installed", "--json", new_venv("2.8.0").see(venv.site).setting, status=1
        ).stdout
    )
    causes = {b["findings"][0]["cause"] for b in report["binaries"] if "scatter" in b["name"]}
    assert causes == {"abi"}


def test_torchsort_with_cuda_and_torch_among_its_build_requirements(install, new_venv):
    venv = new_venv(CUDA_13_TORCH)
    install("torchsort==0.1.10", venv, "-Ctorch.cuda=on", "-Ctorch.archs=sm_90a")
    assert gpu_code_in(only(venv.site, "torchsort/isotonic_cuda*.so")) == {"sm_90a"}
    code = """import torchsort.isotonic_cuda, torchsort, torch
x = torch.tensor([[8.0, 0.0, 5.0]])
print(torchsort.soft_rank(x, regularization_strength=0.01).tolist())"""
    assert venv.execute(code).stdout == "[[3.0, 1.0, 2.0]]\n"


def test_torch_discounted_cumsum_goes_on_without_cuda(install, new_venv):
    venv = new_venv(CPU_TORCH)
    log = install("torch-discounted-cumsum==1.1.0", venv, "-Ctorch.cuda=off", "-v")
    assert "torch_discounted_cumsum_cuda needs CUDA" in log
    code = """import torch, torch_discounted_cumsum as d
print(d.discounted_cumsum_right(torch.ones(1, 3), 0.5).tolist())"""
    assert venv.execute(code).stdout.endswith("[[1.75, 1.5, 1.0]]\n")


USE_MEGATRON = """
import megatron_helpers, numpy
megatron_helpers.enable()
from megatron.core.datasets import helpers, utils
utils.compile_helpers()
index = helpers.build_sample_idx(
    numpy.array([5, 4], numpy.int32), numpy.array([0, 1], numpy.int32), 4, 1, 9)
print(index.tolist(), helpers.build_sample_idx_int32.__module__)
"""


def test_megatron_uses_dataset_helpers_that_were_built_ahead_of_time(row, new_venv, tmp_path):
    venv = new_venv(CPU_TORCH)
    row("megatron-core 0.16.1's dataset helpers, built ahead of time and used by it", venv)
    venv.pip("install", "--no-deps", "megatron-core==0.16.1")
    venv.pip("install", "psutil")
    only(venv.site, "megatron/core/datasets/helpers_cpp*.so").unlink()  # as in a source checkout
    assert "helpers_cpp" in venv.execute("import megatron.core.datasets.helpers", status=1).stderr
    for tool in ("make", "python3-config"):
        write_script(tmp_path / "bin" / tool, "exit 1")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    cli("wheel", EXAMPLES / "megatron_helpers", "-o", tmp_path, venv.setting, env=env)
    venv.pip("install", "--no-deps", only(tmp_path, "*.whl"))
    output = venv.execute(USE_MEGATRON, env=env).stdout
    assert output.endswith("[[0, 0], [0, 4], [1, 3]] megatron_helpers.helpers_cpp\n")


def test_check_passes_torchvision_beside_its_own_torch_and_no_other(row, new_venv):
    venv = new_venv(CUDA_13_TORCH)
    row("`check --installed` with torchvision 0.29.1: passes; fails beside torch 2.4.0", venv)
    venv.pip("install", "--no-deps", "torchvision==0.29.1", "pillow")
    venv.execute(
        "import torch, torchvision; torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 1)"
    )
    assert "ok    torchvision/" in cli("check", "--installed", venv.setting).stdout
    other = new_venv("2.4.0").see(venv.site)
    assert "FAIL  torchvision/" in cli("check", "--installed", other.setting, status=1).stdout
