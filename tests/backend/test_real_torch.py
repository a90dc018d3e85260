"""The examples and samples, compiled against the real torch that runs the tests."""

import shutil
import tarfile

import pytest

from backend.support import (
    BACKEND,
    EXAMPLES,
    PACKAGES,
    cli,
    copy_project,
    only,
    runpath_of,
    unpack,
)
from backend.usage import USE_CLIPPED, USE_SOFTENED, USE_STORE
from backend.wheelhouse import link_packages

# These tests mean the same on a machine with a CUDA torch and a toolkit.
CPU = {"TORCH_EXT_BUILD_CUDA": "off"}


@pytest.mark.slow
def test_a_store_crosses_the_binding(real_torch, tmp_path):
    source = PACKAGES / "store_binding"
    cli("wheel", source, "-o", tmp_path, "--no-isolation", real_torch.setting, env=CPU)
    unpack(only(tmp_path, "*.whl"), real_torch.site)
    real_torch.execute(USE_STORE)


def test_pip_installs_the_setuptools_example_under_isolation_and_editable(
    real_torch, offline, tmp_path
):
    source = copy_project(EXAMPLES / "setuptools_extension", tmp_path / "é x")
    real_torch.pip("install", "-e", source, env=offline | CPU)
    real_torch.execute(USE_CLIPPED)


@pytest.mark.slow
def test_an_unmodified_sdist_has_its_flags_corrected(real_torch, tmp_path):
    with tarfile.open(tmp_path / "careless-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(PACKAGES / "careless_setup", "careless-1.0")
    log = cli("wheel", sdist.name, "-o", tmp_path, "--no-isolation", real_torch.setting, env=CPU)
    assert "replaced -std=c++14 with -std=c++" in log.stderr
    assert "replaced -D_GLIBCXX_USE_CXX11_ABI=" in log.stderr
    unpack(only(tmp_path, "*.whl"), real_torch.site)
    assert runpath_of(only(real_torch.site, "careless/*.so")) == ["$ORIGIN/../torch/lib"]
    code = "from careless import _torch_guard, _C; print(_C.device)"
    assert real_torch.execute(code).stdout == "CPU\n"
    assert real_torch.stamp("careless")["project"] == "careless"


def test_a_setup_py_that_needs_cuda_gets_the_reason_why_it_is_off(real_torch, tmp_path):
    source = copy_project(PACKAGES / "careless_setup", tmp_path / "project")
    env = {**CPU, "CARELESS_NEEDS_CUDA": "1"}
    out = tmp_path / "out"
    log = cli("wheel", source, "-o", out, "--no-isolation", real_torch.setting, env=env, status=2)
    assert "careless._cuda needs CUDA, but it was turned off by TORCH_EXT_BUILD_CUDA" in log.stderr
    assert "Traceback" not in log.stderr
    assert not list(out.iterdir())


def test_setup_py_hooks_ask_for_torch_or_name_it_where_there_is_none(venv, tmp_path):
    link_packages(venv.see(BACKEND), "setuptools", "packaging")
    source = copy_project(PACKAGES / "careless_setup", tmp_path / "project")
    hooks = "import torch_ext_build.setuptools as b; "
    assert (
        "'torch']"
        in venv.execute(hooks + "print(b.get_requires_for_build_wheel())", cwd=source).stdout
    )
    metadata = hooks + "b.prepare_metadata_for_build_wheel('.')"
    assert "setup.py imports torch, but" in venv.execute(metadata, cwd=source, status=1).stderr
    (source / "setup.py").write_text("import setuptools; setuptools.setup(name='p', version='1')")
    venv.execute(metadata, cwd=source)
    assert (source / "p-1.dist-info/METADATA").is_file()


def test_a_source_that_is_no_project_gets_a_message(tmp_path):
    assert "does not exist" in cli("wheel", tmp_path / "gone.tar.gz", status=2).stderr
    assert "has no setup.py" in cli("wheel", tmp_path, status=2).stderr
    shutil.copy(__file__, tmp_path / "text.tar.gz")
    assert "is not a readable sdist" in cli("wheel", tmp_path / "text.tar.gz", status=2).stderr


@pytest.mark.slow
def test_the_stable_example_runs_and_torchs_other_headers_are_refused(real_torch, tmp_path):
    source = copy_project(EXAMPLES / "stable_extension", tmp_path / "source")
    command = ("wheel", source, "-o", tmp_path, "--no-isolation", real_torch.setting)
    cli(*command, env=CPU)
    unpack(only(tmp_path, "*.whl"), real_torch.site)
    real_torch.execute(USE_SOFTENED)
    assert real_torch.stamp("softened")["stable_abi"] == "2.10"
    (source / "shrink.cpp").write_text("#include <ATen/ATen.h>\n")
    assert "may include only torch/csrc/stable" in cli(*command, env=CPU, status=2).stderr
