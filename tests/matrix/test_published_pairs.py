"""`check` beside a real load, for each binary of published wheels under each of four torches."""

import json

import pytest

from backend.support import cli, run, unpack
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, published_wheel

TORCHES = ("2.4.0", "2.8.0", CPU_TORCH, CUDA_13_TORCH)
# Each with the torches for which it was released, and beside which `check` must pass it whole.
WHEELS = {
    "torchvision==0.19.0": ["2.4.0"],
    "torchvision==0.23.0": ["2.8.0"],
    "torchvision==0.29.1": [CUDA_13_TORCH],
    "torchaudio==2.4.0": ["2.4.0"],
    "torchaudio==2.8.0": ["2.8.0"],
    "torchaudio==2.11.0": [CUDA_13_TORCH],
    "torchcodec==0.7.0": [],  # these two need FFmpeg
    "torchcodec==0.11.0": [],
    "torchao==0.13.0": ["2.8.0"],
    "torchao==0.18.0": [],
    "torchtext==0.18.0": [],
    "xformers==0.0.27.post2": ["2.4.0"],
    "fbgemm-gpu-cpu==1.3.0": ["2.8.0"],
    "torch-c-dlpack-ext==0.1.5": ["2.4.0", "2.8.0"],
}
# These say nothing about loading.
REMARKS = ("runpath", "pybind11", "gpu")
# A binary gets a fork of its own, and what its package could give it: the wheel's other libraries.
REAL_LOAD = """
import ctypes, glob, json, os, sys, torch

def loads(path):
    try:
        return bool(ctypes.CDLL(path))
    except OSError as error:
        print(error, file=sys.stderr)
        return False

def loads_after(path, others):
    if not (child := os.fork()):
        os._exit(not (all(map(loads, others)) and loads(path)))
    return os.waitpid(child, 0)[1] == 0

site, *names = sys.argv[1:]
good = []
for _ in names:
    left = [name for name in names if name not in good]
    helpers = [[], *([f"{site}/{name}"] for name in good)]
    more = [name for name in left if any(loads_after(f"{site}/{name}", h) for h in helpers)]
    good += more
    if not more:
        break
print(json.dumps(good))
"""


@pytest.mark.parametrize("requirement", WHEELS)
@pytest.mark.parametrize("torch", TORCHES)
def test_check_agrees_with_the_loader(row, new_venv, torch, requirement):
    venv, wheel = new_venv(torch), published_wheel(requirement)
    row(f"`check` beside a real load of {requirement}", venv)
    result = cli("check", "--json", wheel, venv.setting, status=(0, 1))
    report = {b["name"].rpartition(": ")[2]: b for b in json.loads(result.stdout)["binaries"]}
    unpack(wheel, venv.site)
    real = run(venv.python, "-c", REAL_LOAD, venv.site, *report)
    loaded = set(json.loads(real.stdout.splitlines()[-1]))
    passed = {n for n, b in report.items() if all(f["cause"] in REMARKS for f in b["findings"])}
    assert report and passed == loaded, result.stdout + real.stderr[-3000:]
    if torch in WHEELS[requirement]:
        assert result.status == 0, result.stdout
    if not loaded:
        assert result.status == 1, result.stdout
