"""Real packages for two real torches, by one command from a venv with no torch."""

import json
import os
import shutil

import pytest

from backend.support import BACKEND, ROOT, TOOLS, Venv, run
from matrix.environments import CUDA_13_TORCH
from stack.targets import CUDA_12_TORCH, HOME, SECONDS, copy_of
from torch_ext_build.spec.manylinux import own_tag

PACKAGES = ("causal-conv1d==1.7.0", "nv-grouped-gemm==1.1.4.post8")
IMPORTS = "import torch, causal_conv1d, causal_conv1d_cuda, grouped_gemm, shm_tensor._C"


@pytest.mark.timeout(SECONDS)
def test_both_folders_install_offline_and_import(tmp_path):
    builder = Venv.create(tmp_path / "builder")
    run(TOOLS / "pip", "--python", builder.python, "install", BACKEND)
    run("git", "clone", ROOT, tmp_path / "shm-tensor")
    torches = (CUDA_12_TORCH, CUDA_13_TORCH)
    words = ["wheelhouse", *PACKAGES, "./shm-tensor", *(f"--torch={each}" for each in torches)]
    words += ["-Ctorch.archs=9.0", "--platform", own_tag(), "--json", "-o", HOME / "house"]
    env = {"TORCH_EXT_BUILD_CACHE_DIR": HOME / "cache"}
    result = run(
        builder.root / "bin/torch-ext-build", *words, env=env, cwd=tmp_path, seconds=SECONDS
    )
    print(result.text)
    folders = [target["folder"] for target in json.loads(result.stdout)["targets"]]
    offline = {"PATH": "/nowhere", "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    offline |= {"PIP_FIND_LINKS": "", "UV_PYTHON_DOWNLOADS": "never"}
    for torch, folder, other in zip(torches, folders, folders[::-1], strict=True):
        for tool, source in (("pip", folder), ("uv", folder), ("pip", other)):
            venv = copy_of(torch, tmp_path / "image")
            listed = [
                "install",
                "--no-index",
                "--find-links",
                source,
                "-r",
                f"{source}/requirements.txt",
            ]
            if tool == "pip":
                venv.pip(*listed, env=offline)
            else:
                run(TOOLS / "uv", "pip", *listed, "--python", venv.python, env=offline)
            errors = venv.execute(IMPORTS, status=0 if source == folder else 1).stderr
            assert source == folder or all(version in errors for version in torches)
            shutil.rmtree(venv.root)
