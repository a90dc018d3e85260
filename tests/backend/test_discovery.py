"""Finding the target, its torch, the toolkit and the GPUs, seen through `plan`."""

import json
import os
import sys
from pathlib import Path

import pytest

from backend.standins import write_driver, write_script, write_toolkit
from backend.support import cli, edit
from torch_ext_build._util.errors import BuildError
from torch_ext_build._util.run import run
from torch_ext_build.builder.request import Request
from torch_ext_build.probe.frontend import Frontend
from torch_ext_build.probe.interpreter import inspect_interpreter
from torch_ext_build.probe.target import find_target
from torch_ext_build.probe.torch import import_torch, read_torch
from torch_ext_build.spec.pyproject import load_project


@pytest.fixture
def plan(venv, tmp_path):
    def plan_as_json(*arguments, **env):
        variables = {"PATH": tmp_path / "bin", "CUDA_VISIBLE_DEVICES": "", **env}
        return json.loads(cli("plan", "--json", venv.setting, *arguments, env=variables).stdout)

    return plan_as_json


def test_importing_the_real_torch_and_reading_its_files_agree():
    interpreter = inspect_interpreter(Path(sys.executable), dict(os.environ))
    assert import_torch(interpreter, interpreter.torch_dir) == read_torch(interpreter.torch_dir)


@pytest.mark.parametrize("abi", [0, 1])
def test_a_torch_that_cannot_be_imported_is_read_from_its_files(plan, venv, torches, abi):
    root = torches.install(venv.site, "2.6.0+cu124", abi=abi, cuda="12.4")
    imported = plan()["torch"]
    (root / "__init__.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    from_files = plan()["torch"]
    assert imported.pop("origin") == "imported"
    assert "libcudnn.so.9" in from_files.pop("origin")
    assert from_files == imported
    assert imported["cxx11_abi"] is bool(abi)


@pytest.mark.parametrize("linked", ["headers", "libraries"])
def test_condas_torch_uses_its_environments_headers_and_no_macros(venv, torches, linked):
    root, prefix = torches.install(venv.site), venv.root / "prefix"
    prefix.mkdir()
    (root / "include").rename(prefix / "include")
    (root / "include").mkdir()
    if linked == "headers":
        (root / "include/ATen").symlink_to(prefix / "include/ATen")
    else:
        (root / "lib").rename(prefix / "lib")
        (root / "lib").symlink_to(prefix / "lib")
    edit(root / "_C.py", "_cxxabi1011", "_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1")
    torch = import_torch(inspect_interpreter(venv.python, {}), root)
    assert torch.include_dirs[2:] == [prefix / "include", prefix / "include/torch/csrc/api/include"]
    assert torch.pybind11_macros == {}


def test_a_broken_or_old_torch_is_one_message(venv, torches):
    root = torches.install(venv.site, "2.3.1")
    assert "the oldest supported is 2.4" in cli("plan", venv.setting, status=2).stderr
    (root / "lib/libc10.so").write_bytes(b"")
    assert "is incomplete" in cli("plan", venv.setting, status=2).stderr


def test_a_folder_left_by_an_uninstall_is_no_torch(venv):
    (venv.site / "torch/lib").mkdir(parents=True)
    assert "has no torch" in cli("plan", venv.setting, status=2).stderr


def test_a_named_interpreter_that_is_none_is_an_error(tmp_path):
    assert "No such file" in cli("plan", f"-Ctorch.python={tmp_path}/gone", status=2).stderr
    assert "does not answer as Python" in cli("plan", "-Ctorch.python=true", status=2).stderr


def test_an_interpreter_of_another_python_abi_is_refused(tmp_path, monkeypatch):
    report = {"executable": "/x", "abi": "cpython-39-x", "sys_path": [], "torch_dir": "/x/torch"}
    report |= {"install_dir": "/x", "variables": {}, "loaded": [], "version": "3.9.0"}
    other = write_script(tmp_path / "bin/python", f"echo 'torch-ext-build:{json.dumps(report)}'")
    config, frontend = {"torch.python": str(other)}, Frontend((), {}, tmp_path)
    request = Request.load(config, load_project(tmp_path), frontend, {})
    with pytest.raises(BuildError, match="its Python ABI is cpython-39-x"):
        request.plan()
    monkeypatch.setattr(sys, "prefix", "/cache/builds-v0/.tmp1")
    target = find_target(
        None, Frontend(("uv", "build"), {"VIRTUAL_ENV": str(tmp_path)}, tmp_path), {}
    )
    assert target.interpreter.executable != Path("/x")
    assert "its Python ABI is cpython-39-x" in target.notices[0]


def test_a_command_that_hangs_is_given_up():
    answer = run(["sleep", "60"], seconds=0.1)
    assert (answer.ok, answer.error_summary) == (False, "no answer within 0.1 s")


def test_the_toolkit_root_comes_from_nvcc_and_not_from_its_wrappers_folder(
    plan, venv, torches, tmp_path
):
    torches.install(venv.site, cuda="12.8")
    root = write_toolkit(tmp_path / "the toolkit", "12.8")
    write_script(tmp_path / "bin/nvcc", f'exec "{root}/bin/nvcc" "$@"')
    cuda = plan()["cuda"]
    assert (cuda["home"], cuda["toolkit"]) == (str(root), "12.8")
    assert cuda["archs"] == ["7.0", "7.5", "8.0", "9.0"]


def test_a_named_toolkit_is_final_but_among_found_ones_torchs_major_wins(
    plan, venv, torches, tmp_path
):
    torches.install(venv.site, cuda="12.8")
    write_toolkit(tmp_path, "13.0")
    wheels = write_toolkit(venv.site / "nvidia/cuda_nvcc", "12.6")
    assert plan()["cuda"]["home"] == str(wheels)
    assert "nvcc is CUDA 13.0 (CUDA_HOME)" in plan(CUDA_HOME=tmp_path)["cuda"]["reason"]
    assert plan(f"-Ctorch.cuda-home={wheels}", CUDA_HOME=tmp_path)["cuda"]["enabled"]
    assert "passed over CUDA_HOME" in plan(CUDA_HOME=tmp_path / "gone")["notices"][0]
    error = cli("plan", venv.setting, "-Ctorch.cuda-home=/gone", status=2).stderr
    assert "-C torch.cuda-home is '/gone', but /gone/bin/nvcc does not exist" in error


def test_a_compiler_that_nvcc_refuses_is_replaced_or_named(plan, venv, torches, tmp_path):
    torches.install(venv.site, cuda="13.0")
    write_toolkit(tmp_path, accepts="*g++-11")
    reason = plan(CXX="/new/g++")["cuda"]["reason"]
    assert "nvcc 13.0 cannot compile with /new/g++ (unsupported GNU version!)" in reason
    older = write_script(tmp_path / "bin/g++-11", "")
    text = cli("plan", venv.setting, env={"PATH": tmp_path / "bin"}).stdout
    assert f"host compiler  {older} (accepted by nvcc)" in text


def test_visible_gpus_give_the_architectures(plan, venv, torches, tmp_path):
    torches.install(venv.site, cuda="13.0")
    write_toolkit(tmp_path)
    cuda = plan(LD_LIBRARY_PATH=write_driver(tmp_path / "driver", 90, 86, 90))["cuda"]
    assert (cuda["archs"], cuda["archs_reason"]) == (["8.6", "9.0"], "the visible GPUs")


def test_a_compiler_cache_is_used_when_present(plan, venv, torches, tmp_path):
    torches.install(venv.site)
    assert plan()["compiler_cache"] is None
    sccache = write_script(tmp_path / "bin/sccache", "")
    assert plan()["compiler_cache"] == str(sccache)
