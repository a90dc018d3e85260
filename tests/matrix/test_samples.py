"""The examples and samples on every kind of torch, and with a real nvcc."""

import os

import pytest

from backend.support import EXAMPLES, PACKAGES, ROOT, append, cli, copy_project, only, run
from backend.usage import USE_CLIPPED, USE_SCALED_ADD, USE_STORE
from matrix.binaries import gpu_code_in
from matrix.environments import CUDA_13_TORCH, NEWEST
from torch_ext_build.probe.interpreter import inspect_interpreter
from torch_ext_build.probe.torch import import_torch, read_torch

TORCHES = [("2.4.0", None), ("2.8.0", None), (CUDA_13_TORCH, None), (NEWEST, "3.13")]
CUDA_ON = "-Ctorch.cuda=on"


@pytest.fixture
def install(cuda_13, tmp_path):
    def build_and_install(source, venv, *settings, env=None):
        options = ("-o", tmp_path / "wheels", venv.setting, *settings)
        wheel = cli("wheel", source, *options, env=cuda_13 | (env or {})).stdout.strip()
        venv.pip("install", "--no-deps", "--force-reinstall", wheel)

    return build_and_install


@pytest.mark.parametrize(("torch", "python"), TORCHES)
def test_both_probes_agree_and_a_store_crosses_the_binding(row, new_venv, install, torch, python):
    venv = new_venv(torch, python)
    row("Importing torch and reading its files agree; a `Store` crosses a binding", venv)
    interpreter = inspect_interpreter(venv.python, dict(os.environ))
    assert import_torch(interpreter, interpreter.torch_dir) == read_torch(interpreter.torch_dir)
    install(PACKAGES / "store_binding", venv, "-Ctorch.cuda=off")
    venv.execute(USE_STORE)


def test_without_torchs_pybind11_macros_the_store_does_not_cross(new_venv, install, row, tmp_path):
    venv = new_venv("2.4.0")
    row("Control: without torch's pybind11 macros the `Store` fails, and `check` warns", venv)
    source = copy_project(PACKAGES / "store_binding", tmp_path / "project")
    append(source / "CMakeLists.txt", "target_compile_options(_C PRIVATE -UPYBIND11_BUILD_ABI)")
    install(source, venv, "-Ctorch.cuda=off")
    assert "incompatible function arguments" in venv.execute(USE_STORE, status=1).stderr
    assert "warning: pybind11" in cli("check", "--installed", venv.setting).stdout


@pytest.mark.parametrize(("torch", "python"), [("2.4.0", "3.10"), (NEWEST, "3.13")])
def test_the_setuptools_example_takes_the_backend_from_a_git_url(
    row, new_venv, tmp_path, torch, python
):
    venv = new_venv(torch, python)
    row("`pip install` of the setuptools example, the backend from a git URL", venv)
    backend = f"torch-ext-build @ git+{ROOT.as_uri()}#subdirectory=build_backend"
    source = copy_project(EXAMPLES / "setuptools_extension", tmp_path / "p", backend)
    venv.pip("install", "--no-deps", source)
    venv.execute(USE_CLIPPED)


def test_the_cmake_example_holds_exactly_the_architectures_asked_for(
    row, new_venv, install, tmp_path
):
    venv = new_venv(CUDA_13_TORCH)
    row("The CMake example for `8.0 9.0a+PTX 10.0f`, with CMake 3.25, in an odd folder", venv)
    venv.pip("install", "cmake==3.25.0", "scikit-build-core==1.1.0")
    source = copy_project(EXAMPLES / "cmake_extension", tmp_path / "my données")
    env = {"TORCH_CUDA_ARCH_LIST": '"sm_80, 9.0a+ptx;100f-real"'}
    install(source, venv, CUDA_ON, "--no-isolation", env=env)
    code = gpu_code_in(only(venv.site, "scaled_add/_C*.so"))
    # cuobjdump lists family code under its plain name.
    assert code - {"sm_100", "sm_100f"} == {"sm_80", "sm_90a", "compute_90a"}
    assert len(code) == 4
    assert venv.stamp("scaled_add")["cuda"]["archs"] == ["8.0", "9.0a+PTX", "10.0f"]
    venv.execute(USE_SCALED_ADD)


def test_a_toolkit_made_of_pip_wheels_builds_both_kinds_of_project(
    row, new_venv, install, tmp_path
):
    venv = new_venv(CUDA_13_TORCH)
    row("A toolkit made of pip wheels: the CMake example and a `CUDAExtension`", venv)
    parts = ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-cccl", "cuda-runtime")
    venv.pip("install", "--ignore-installed", *(f"nvidia-{part}==13.0.*" for part in parts))
    settings = (CUDA_ON, "-Ctorch.archs=8.6", f"-Ctorch.cuda-home={venv.site}/nvidia/cu13")
    install(EXAMPLES / "cmake_extension", venv, *settings)
    install(copy_project(PACKAGES / "careless_setup", tmp_path / "project"), venv, *settings)
    for pattern in ("scaled_add/_C*.so", "careless/_cuda*.so"):
        assert gpu_code_in(only(venv.site, pattern)) == {"sm_86"}
    assert venv.stamp("careless")["cuda"]["archs"] == ["8.6"]
    venv.execute(USE_SCALED_ADD)


def test_another_cuda_major_is_refused_and_then_allowed(row, new_venv, install, cuda_13, tmp_path):
    venv = new_venv("2.8.0")
    row("nvcc 13 beside a CUDA 12 torch: refused, then built with `allow-cuda-mismatch`", venv)
    # A toolkit that an earlier test has fetched would fit this torch.
    own_cache = f"-Ctorch.cache-dir={tmp_path / 'cache'}"
    error = cli("plan", venv.setting, own_cache, CUDA_ON, env=cuda_13, status=2).stderr
    assert "-C torch.allow-cuda-mismatch=true" in error
    settings = (own_cache, CUDA_ON, "-Ctorch.archs=8.0", "-Ctorch.allow-cuda-mismatch=true")
    install(EXAMPLES / "cmake_extension", venv, *settings)
    install(copy_project(PACKAGES / "careless_setup", tmp_path / "project"), venv, *settings)
    for pattern in ("scaled_add/_C*.so", "careless/_cuda*.so"):
        assert "libcudart" not in run("readelf", "-d", only(venv.site, pattern)).stdout
    venv.execute(USE_SCALED_ADD)
