"""Installs and imports the unmodified sdists of Megatron's native stack, for one GPU."""

import json
import subprocess
import sys
import time

import pytest

from backend.support import BACKEND, cli, environment
from matrix.binaries import gpu_code_in
from matrix.environments import CUDA_13_TORCH
from stack.targets import ARCH, CUDA_12_TORCH, SECONDS, VARIABLES, command, copy_of, target

pytestmark = pytest.mark.timeout(SECONDS)
CODE = {f"sm_{ARCH.replace('.', '')}"}
FUSED_ADAM = {"DS_BUILD_FUSED_ADAM": "1"}
# The requirement, its compiled module, and something that the module must have.
PACKAGES = {
    "causal-conv1d": ("==1.7.0", "causal_conv1d_cuda", "causal_conv1d_fwd"),
    "deepspeed": ("==0.20.3", "deepspeed.ops.adam.fused_adam_op", "multi_tensor_adam"),
    "nv-grouped-gemm": ("==1.1.4.post8", "grouped_gemm_backend", "gmm"),
    "mamba-ssm": ("<=2.3.2.post1", "selective_scan_cuda", "fwd"),  # that one needs triton 3.5
}
# 2.21 needs a newer cuBLAS than that torch pins.
TRANSFORMER_ENGINE = {
    CUDA_12_TORCH: ["transformer-engine-torch==2.8.0"],
    CUDA_13_TORCH: ["transformer-engine-torch==2.21.0", "--override=nvidia-cublas>=13.3"],
}


def libraries_of_torch(venv):
    patterns = ("torch-*", "triton-*", "nvidia_*")
    return {path.name for pattern in patterns for path in venv.site.glob(f"{pattern}.dist-info")}


def machine_code_in(path):
    return {name for name in gpu_code_in(path) if name.startswith("sm_")}


def module_file(venv, name):
    _, module, function = PACKAGES[name]
    code = f"import torch, {module} as m; m.{function}; print(m.__file__)"
    return venv.execute(code).stdout.splitlines()[-1]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_is_installed_and_imported(venv, name):
    before = libraries_of_torch(venv)
    command("install", venv, name + PACKAGES[name][0], env=FUSED_ADAM)
    assert machine_code_in(module_file(venv, name)) == CODE
    assert libraries_of_torch(venv) >= before
    assert "nothing to install" in command("install", venv, name, env=FUSED_ADAM).stderr


def test_transformer_engine_is_installed_and_imported(torch, tmp_path):
    venv = copy_of(torch, tmp_path / "venv")
    command("install", venv, *TRANSFORMER_ENGINE[torch])
    code = (
        "import torch, transformer_engine.pytorch, transformer_engine_torch as m; "
        "print(m.DType.kFloat32)"
    )
    assert "kFloat32" in venv.execute(code).stdout
    cli("check", "--installed", venv.setting)


def test_a_transformer_engine_that_cannot_load_is_refused_before_it_compiles(tmp_path):
    venv = copy_of(CUDA_13_TORCH, tmp_path / "venv")
    result = command("install", venv, "transformer-engine-torch==2.21.0", status=2)
    assert "undefined symbol: cublasLt" in result.stdout and "--override" in result.stdout
    assert "built in" not in result.stderr


def test_the_cuda_12_toolkit_was_fetched():
    venv = target(CUDA_12_TORCH)
    cuda = json.loads(command("plan", venv, "--json").stdout)["cuda"]
    assert cuda["toolkit"] == "12.8" and "/toolkits/" in cuda["home"]


def test_repair_after_a_change_of_torch_and_cuda(tmp_path):
    venv, names = copy_of(CUDA_12_TORCH, tmp_path / "venv"), ("causal-conv1d", "deepspeed")
    command("install", venv, *(name + PACKAGES[name][0] for name in names), env=FUSED_ADAM)
    venv.pip("install", f"torch=={CUDA_13_TORCH}")
    assert "torch-ext-build repair" in venv.execute("import causal_conv1d_cuda", status=1).stderr
    # It must remember the architecture. deepspeed's variable is not declared, so it is given again.
    command("repair", venv, "--yes", env={**FUSED_ADAM, "TORCH_EXT_BUILD_ARCHS": ""})
    assert [machine_code_in(module_file(venv, name)) for name in names] == [CODE, CODE]
    cli("check", "--installed", venv.setting)


def test_the_first_files_of_flash_attn_compile(tmp_path):
    """All 73 take hours, so its real build is stopped after two."""
    venv = target(CUDA_13_TORCH)

    def finished():
        logs = tmp_path.glob("*/resolver/tmp/pip-install-*/flash*/build/temp*/.ninja_log")
        return [line.split("\t")[3] for log in logs for line in log.read_text().splitlines()[1:]]

    words = [sys.executable, "-m", "torch_ext_build", "install", "flash-attn==2.8.3.post2"]
    env = environment({**VARIABLES, "PYTHONPATH": BACKEND, "TMPDIR": tmp_path})
    with subprocess.Popen([*words, venv.setting], env=env) as process:
        try:
            while len(kernels := [name for name in finished() if "/src/" in name]) < 2:
                assert process.poll() is None
                time.sleep(1)
            assert [gpu_code_in(name) for name in kernels[:2]] == [CODE] * 2
        finally:
            process.terminate()
    assert not list(venv.site.glob("flash_attn*")) and not list(tmp_path.glob("torch-ext-build-*"))
