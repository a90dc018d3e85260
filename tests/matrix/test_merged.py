"""Real projects, merged for several real torches, and one install used under each in turn."""

import os
import sys

import pytest

from backend.standins import write_script
from backend.support import BACKEND, EXAMPLES, TOOLS, Venv, cli, copy_project, only, run
from backend.usage import USE_SOFTENED
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, sdist, with_torch

USE_SCATTER = """import torch, torch_scatter
found = torch_scatter.scatter_max(torch.tensor([1, 5, 3]), torch.tensor([0, 0, 1]))[0]
assert found.tolist() == [5, 3]"""
# With no GPU, reaching the module's own check of its input is as far as a call can go.
USE_CONV = """import torch, causal_conv1d
try:
    causal_conv1d.causal_conv1d_fn(torch.ones(1, 2, 8), torch.ones(2, 3))
except RuntimeError as error:
    assert "x.is_cuda()" in str(error), error
else:
    raise AssertionError"""


@pytest.fixture
def merge(tmp_path):
    """Run the manual's script."""
    write_script(tmp_path / "bin/torch-ext-build", f'exec {sys.executable} -m torch_ext_build "$@"')
    path = os.pathsep.join([str(tmp_path / "bin"), str(TOOLS), os.environ["PATH"]])

    def for_torches(source, torches, **variables):
        pythons = [with_torch(version).python for version in torches]
        script = EXAMPLES / "containers/merged_wheel.sh"
        env = {"PATH": path, "PYTHONPATH": BACKEND, **variables}
        return run(
            script, source, tmp_path / "dist", *pythons, env=env, seconds=3400
        ).stdout.strip()

    return for_torches


@pytest.fixture
def in_turn(row, tmp_path):
    """Install a wheel once, and yield its venv with one torch after another."""

    def under(what, wheel, torches):
        venv = Venv.create(tmp_path / "user")
        run(sys.executable, "-m", "pip", "--python", venv.python, "install", "--no-deps", wheel)
        for version in torches:
            (venv.site / "borrowed.pth").write_text(f"{with_torch(version).site}\n")
            row(what, venv)
            cli("check", "--installed", venv.setting)
            yield venv

    return under


def test_shm_tensor(merge, in_turn, checkout):
    torches = ("2.4.0", "2.8.0", CPU_TORCH)
    wheel = merge(checkout, torches, TORCH_EXT_BUILD_CUDA="off")
    assert "manylinux" in wheel
    for venv in in_turn("One merged shm-tensor: `selftest`", wheel, torches):
        run(venv.python, "-m", "shm_tensor", "selftest")
    (venv.site / "borrowed.pth").write_text(f"{with_torch(CUDA_13_TORCH).site}\n")
    error = run(venv.python, "-m", "shm_tensor", "selftest", status=None).stderr
    assert "has no build for torch 2.14.1" in error and "Traceback" not in error


def test_torch_scatter(merge, in_turn, cuda_13):
    torches = ("2.4.0", "2.8.0")
    wheel = merge(sdist("torch-scatter==2.1.2", cuda_13), torches, TORCH_EXT_BUILD_CUDA="off")
    for venv in in_turn("One merged torch-scatter 2.1.2", wheel, torches):
        venv.execute(USE_SCATTER)


def test_causal_conv1d(merge, in_turn, cuda_13):
    torches = ("2.8.0", CUDA_13_TORCH)
    source = sdist("causal-conv1d==1.7.0", cuda_13 | {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"})
    wheel = merge(source, torches, TORCH_EXT_BUILD_ARCHS="8.0", TORCH_EXT_BUILD_FETCH_TOOLKIT="on")
    for venv in in_turn("One merged causal-conv1d 1.7.0, for CUDA 12 and 13", wheel, torches):
        venv.execute(USE_CONV)


def test_one_build_on_the_stable_abi(in_turn, tmp_path):
    source = copy_project(EXAMPLES / "stable_extension", tmp_path / "source")
    cli("wheel", source, "-o", tmp_path, with_torch(CUDA_13_TORCH).setting)
    wheel = only(tmp_path, "*.whl")
    for venv in in_turn("One build of the stable ABI example", wheel, (CPU_TORCH, CUDA_13_TORCH)):
        venv.execute(USE_SOFTENED)
