"""The blocks of the backend's manual that need a CUDA torch, several torches, an index or time."""

import os
import zipfile

import pytest

from backend.shell import Shell
from backend.support import only, run
from backend.usage import USE_CLIPPED
from matrix.binaries import gpu_code_in
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, throwaway, with_torch
from support.manual import manual_block

SECONDS = 3400


@pytest.fixture
def new_shell(new_venv, checkout, tmp_path):
    """Make a shell in a clone of its own. With `command`, torch-ext-build is installed."""

    def make(torch, *, command=True, **variables):
        venv = new_venv(torch)
        clone = tmp_path / f"clone-of-{venv.root.name}"
        run("git", "clone", "--quiet", checkout, clone)
        shell = Shell(venv, clone, {"PATH": os.environ["PATH"], **variables})
        if command:
            shell.run("pip install ./build_backend")
        return shell

    return make


def test_building_shm_tensor_and_rebuilding_it_for_another_torch(row, new_shell):
    shell = new_shell(CPU_TORCH, command=False)
    venv = shell.venv
    row("The manual: `pip install .`, rebuilds by pip and uv, and an editable install", venv)
    assert CPU_TORCH in shell.run(manual_block("tensors.md", "shm-tensor info")).stdout
    shell.env["TORCH_EXT_BUILD_CUDA"] = "off"
    for torch, rebuild in (
        ("2.8.0", manual_block("tensors.md", "--force-reinstall")),
        (CPU_TORCH, "uv pip install --no-cache --reinstall --no-deps ."),
    ):
        (venv.site / "borrowed.pth").write_text(f"{with_torch(torch).site}\n")
        assert "was built for torch" in venv.execute("import shm_tensor", status=1).stderr
        shell.run(rebuild)
        venv.execute("import shm_tensor")
    shell.run("pip install scikit-build-core cmake ninja; pip install --no-build-isolation -e .")
    assert str(shell.cwd) in venv.execute("import shm_tensor as s; print(s.__file__)").stdout
    shell.run("shm-tensor selftest")


def test_building_shm_tensor_with_cuda(row, new_shell, cuda_13):
    shell = new_shell(CUDA_13_TORCH, command=False, **cuda_13)
    row("The manual: `pip install .` with `cuda=on` and two architectures", shell.venv)
    shell.run(manual_block("tensors.md", "torch.cuda=on"))
    module = only(shell.venv.site, "shm_tensor/_C*.so")
    assert gpu_code_in(module) == {"sm_80", "sm_90", "compute_90"}


@pytest.mark.parametrize("torch", [CPU_TORCH, CUDA_13_TORCH])
def test_wheel_of_an_unmodified_project(row, new_shell, torch):
    shell = new_shell(torch)
    row("The manual: `wheel torch-discounted-cumsum`", shell.venv)
    shell.run(manual_block("backend.md", "torch-discounted-cumsum"))
    shell.venv.pip("install", "--no-deps", only(shell.cwd, "dist/*.whl"))
    shell.venv.execute("import torch, torch_discounted_cumsum_cpu")


def test_a_run_time_compile(row, new_shell):
    shell = new_shell(CPU_TORCH)
    row("The manual: `run`", shell.venv)
    shell.env["TORCH_EXTENSIONS_DIR"] = shell.cwd / "modules"
    shell.env["PATH"] += f"{os.pathsep}{with_torch(CPU_TORCH).python.parent}"  # for ninja
    assert "tensor([3., 3.])" in shell.run(manual_block("backend.md", "run_time_compile")).stdout


@pytest.mark.parametrize(("torch", "cuda"), [("2.8.0", "12.8"), (CUDA_13_TORCH, "13.0")])
def test_a_toolkit_for_other_tools(row, new_shell, torch, cuda):
    shell = new_shell(torch)
    row("The manual: `toolkit --fetch`", shell.venv)
    text = manual_block("backend.md", "toolkit --fetch") + '"$CUDA_HOME/bin/nvcc" --version'
    assert f"release {cuda}" in shell.run(text).stdout


def test_installing_the_real_causal_conv1d(row, new_shell, cuda_13):
    shell = new_shell(CUDA_13_TORCH, **cuda_13)
    row("The manual: `install causal-conv1d`", shell.venv)
    shell.run(manual_block("install.md", "causal-conv1d --dry-run"), seconds=SECONDS)
    shell.venv.execute("import torch, causal_conv1d_cuda")
    assert gpu_code_in(only(shell.venv.site, "causal_conv1d_cuda*.so")) == {"sm_80"}


def test_merging_the_builds_for_two_torches(row, new_shell):
    shell = new_shell(CPU_TORCH)
    # The block's venvs exist already and see the cached torches, so pip downloads none.
    torches = ("2.8.0", CUDA_13_TORCH)
    venvs = [throwaway(with_torch(torch), shell.cwd / f"venv-{torch}") for torch in torches]
    for venv in venvs:
        (venv.site / "borrowed.pth").rename(venv.root / "borrowed.pth")
        run(venv.python, "-m", "ensurepip", "--default-pip")  # it skips a pip that it can see
        (venv.root / "borrowed.pth").rename(venv.site / "borrowed.pth")
    shell.run(manual_block("wheels.md", "torch-ext-build merge"))
    for venv in venvs:
        row("The manual: one merged wheel of the setuptools example", venv)
        assert not list(venv.site.glob("torch*"))
        venv.pip("install", only(shell.cwd, "merged/*.whl"))
        venv.execute(USE_CLIPPED)


def test_the_container_recipe_is_reproducible_and_holds_the_architectures_asked_for(
    row, new_shell, cuda_13, tmp_path
):
    variables = {"CCACHE_DISABLE": "1", "SOURCE_DATE_EPOCH": "1700000000", **cuda_13}
    shell = new_shell(CUDA_13_TORCH, command=False, **variables)
    row("The CI recipe for `8.0 9.0a+PTX`: exactly that code; selftest with no driver", shell.venv)
    row("Two builds in two folders, with no compiler cache: identical wheels", shell.venv)
    recipe = manual_block("wheels.md", "build_wheel.sh")
    shell.run(recipe, seconds=SECONDS)
    first = only(shell.cwd, "dist/*manylinux*.whl")
    run("git", "clone", "--quiet", shell.cwd, tmp_path / "second")
    shell.cwd = tmp_path / "second"
    shell.run(next(line for line in recipe.splitlines() if "build_wheel.sh" in line))
    with zipfile.ZipFile(first) as wheel:
        assert not [name for name in wheel.namelist() if ".libs/lib" in name]
    shell.venv.pip("install", first)
    module = only(shell.venv.site, "shm_tensor/_C*.so")
    assert gpu_code_in(module) == {"sm_80", "sm_90a", "compute_90a"}
    assert "libcuda.so" not in run("readelf", "-d", module).stdout
    assert first.read_bytes() == only(shell.cwd, "dist/*manylinux*.whl").read_bytes()
