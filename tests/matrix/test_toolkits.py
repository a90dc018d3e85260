"""Toolkits that are fetched or come from conda-forge, used by a backend installed elsewhere."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from backend.projects import FIND_TORCH, KERNEL, Tiny, cuda_extension, module
from backend.standins import write_toolkit
from backend.support import BACKEND, PACKAGES, TOOLS, Venv, copy_project, only, run
from matrix.binaries import gpu_code_in
from matrix.environments import CUDA_13_TORCH, cache_folder, sdist, with_torch
from support.programs import without_program


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    venv = Venv.create(tmp_path_factory.mktemp("installed") / "venv")
    run(sys.executable, "-m", "pip", "--python", venv.python, "install", BACKEND)
    return venv.root / "bin/torch-ext-build"


@pytest.fixture
def without_toolkit(tmp_path):
    """Variables under which the cache is empty, and the only toolkit fits no torch."""
    return {
        "CUDA_HOME": write_toolkit(tmp_path / "cuda-11", "11.8"),
        "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache",
        "PATH": f"{TOOLS}:{os.environ['PATH']}",
    }


def test_a_hard_coded_abi_and_toolkit_give_a_module_for_torchs_own(
    row, new_venv, command, without_toolkit, tmp_path
):
    venv = new_venv("2.8.0")
    row("A setup.py with the old ABI and /usr/local/cuda in its flags; nvcc is fetched", venv)
    source = copy_project(PACKAGES / "hard_coded", tmp_path / "project")
    built = run(command, "wheel", source, "-o", tmp_path, venv.setting, env=without_toolkit)
    assert "fetching nvcc 12.8 from conda-forge" in built.stderr
    venv.pip("install", built.stdout.strip())
    code = "import mover; print(mover.headers, 'libcudart.so.13' in open('/proc/self/maps').read())"
    assert venv.execute(code).stdout == "12080 False\n"
    older = new_venv("2.4.0")
    older.pip("install", built.stdout.strip())
    error = older.execute("import torch, mover", status=1).stderr
    assert "mover was built for torch 2.8.0+cu128, but torch 2.4.0+cu121 is installed" in error
    assert "torch-ext-build wheel ." in error


@pytest.mark.parametrize("torch", ["2.4.0", "2.8.0", CUDA_13_TORCH])
def test_a_fetched_toolkit_passes_find_package_torch(
    row, new_venv, command, without_toolkit, tmp_path, torch
):
    venv = new_venv(torch)
    row("`toolkit --fetch`, then find_package(Torch) with cuDNN, NCCL, cuBLAS and the stub", venv)
    view = run(command, "toolkit", "--fetch", venv.setting, env=without_toolkit).stdout.strip()
    cuda = venv.execute("import torch; print(torch.version.cuda)").stdout.strip()
    assert f"release {cuda}," in run(f"{view}/bin/nvcc", "--version").stdout
    tiny = Tiny(tmp_path / "tiny", venv, without_toolkit).write(None, FIND_TORCH)
    assert "the audit against" in tiny.install("-Ctorch.archs=8.0").stderr
    assert gpu_code_in(tiny.binary) == {"sm_80"}


@pytest.mark.parametrize("activated", [True, False])
def test_conda_forges_toolkit(row, tmp_path, activated):
    prefix = cache_folder() / "conda-cuda-13.0"
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    if not prefix.exists():
        packages = ("python=3.11", "cuda-nvcc=13.0", "cuda-version=13.0")
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
    venv = Venv.create(tmp_path / "venv", prefix / "bin/python").see(with_torch(CUDA_13_TORCH).site)
    row(f"conda-forge's nvcc 13.0, {'' if activated else 'not '}activated", venv)
    env = {"CUDA_HOME": prefix / "targets/x86_64-linux", "PATH": os.environ["PATH"]}
    if activated:
        lines = (
            run("micromamba", "run", "-p", prefix, "env", "-0").stdout.rstrip("\0\n").split("\0")
        )
        env = dict(line.split("=", 1) for line in lines)
    for name, setup, files in [
        ("cmake", None, FIND_TORCH),
        ("setup", cuda_extension("k.cu"), {"k.cu": KERNEL}),
    ]:
        tiny = Tiny(tmp_path / name / "tiny", venv, env).write(setup, files)
        assert f"13.0 in {prefix}" in tiny.install("-Ctorch.archs=8.6").stderr
        assert gpu_code_in(tiny.binary) == {"sm_86"}


@pytest.mark.parametrize("torch", ["2.8.0", CUDA_13_TORCH])
def test_causal_conv1d_holds_exactly_the_architecture_asked_for(
    row, new_venv, command, cuda_13, tmp_path, torch
):
    venv = new_venv(torch)
    row("The sdist of causal-conv1d 1.7.0 for 9.0: exactly that code, and it imports", venv)
    source = sdist("causal-conv1d==1.7.0", cuda_13)
    env = {**cuda_13, "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache"}
    run(command, "wheel", source, "-o", tmp_path, venv.setting, "-Ctorch.archs=9.0", env=env)
    venv.pip("install", "--no-deps", only(tmp_path, "*.whl"))
    assert gpu_code_in(only(venv.site, "causal_conv1d_cuda.*.so")) == {"sm_90"}
    assert venv.stamp("causal_conv1d_cuda")["cuda"]["archs"] == ["9.0"]
    venv.execute("import causal_conv1d_cuda as c, causal_conv1d; c.causal_conv1d_fwd")


COMPILES_AT_RUN_TIME = """
import os, torch
from torch.utils.cpp_extension import load_inline
kernel = "__global__ void twice(float* x) { *x *= 2; } int runtime() { return CUDART_VERSION; }"
host = "int runtime(); torch::Tensor plus_runtime(torch::Tensor t) { return t + runtime(); }"
module = load_inline("late", host, kernel, functions="plus_runtime")
major, minor = map(int, torch.version.cuda.split("."))
assert module.plus_runtime(torch.tensor(0)) == 1000 * major + 10 * minor
assert not torch.cuda.is_available()
os.write(1, f"{module.__file__}\\n".encode())
"""


@pytest.mark.parametrize("torch", ["2.4.0", "2.8.0", CUDA_13_TORCH])
def test_ranks_compile_cuda_at_run_time_with_a_toolkit_fetched_once(
    row, new_venv, command, without_toolkit, tmp_path, torch
):
    venv = new_venv(torch)
    row("`run`, with `load_inline` of a kernel on two ranks; nvcc is fetched on the way", venv)
    (tmp_path / "train.py").write_text(COMPILES_AT_RUN_TIME)
    env = without_toolkit | {"TORCH_EXTENSIONS_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [venv.python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    job = [*torchrun, "--nproc-per-node=2", tmp_path / "train.py"]
    result = run(command, "run", "-Ctorch.archs=8.6", "--", *job, env=env)
    first, second = result.stdout.split()
    assert first == second and gpu_code_in(Path(first)) == {"sm_86"}
    assert result.stderr.count("torch-ext-build: fetching") == 1


def test_a_killed_build_resumes_with_nothing_set_up(row, new_venv, command, tmp_path):
    venv = new_venv(CUDA_13_TORCH)
    row("ccache is fetched, and a killed build resumes from its objects", venv)
    path = without_program("/usr/bin:/bin", "ccache", tmp_path / "bin")
    env = {"PATH": f"{path}:{Path(shutil.which('nvcc')).parent}", "XDG_CACHE_HOME": tmp_path}
    env["TORCH_EXT_BUILD_CACHE_DIR"] = tmp_path / "cache"
    # It kills the command, whose PID the shell below has left, before its second module.
    setup = cuda_extension("k.cu") + (
        "\noptions['ext_modules'].append(extension('tiny._D', ['d.cpp']))\n"
        "first = BuildExtension.build_extension\n"
        "def build(self, ext):\n"
        "    if ext.name == 'tiny._D' and os.getenv('KILL'):\n"
        f"        sys.exit(os.system('kill -9 $(cat {tmp_path}/pid)'))\n"
        "    first(self, ext)\n"
        "BuildExtension.build_extension = build"
    )
    project = Tiny(tmp_path / "tiny", venv, env).write(
        setup, {"k.cu": KERNEL, "d.cpp": module("_D")}
    )
    words = [command, *project.arguments("-Ctorch.archs=8.0", isolated=True)]
    shell = ["sh", "-c", f'echo $$ > {tmp_path}/pid; exec "$@"', "sh"]
    killed = run(*shell, *words, env=env | {"KILL": "1"}, status=-9)
    assert "fetching ccache from conda-forge" in killed.stderr
    assert "2 of 3 files from ccache" in run(*words, env=env).stderr
