"""Choosing, viewing and fetching a toolkit, with stand-in toolkits. The matrix has real ones."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from backend.projects import module
from backend.stacks import write
from backend.standins import compile_library, write_script, write_toolkit
from backend.support import cli
from torch_ext_build.toolkit.fetch_conda import channel_in, conda_settings

NEEDS_CUDA = """
if "/views/" not in os.getenv("CUDA_HOME", ""):
    raise SystemExit("error: nvcc was not found")
options["ext_modules"] = []
"""


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def view_of(venv, tmp_path):
    def view(**env):
        variables = {"PATH": tmp_path / "bin", **env}
        return Path(cli("toolkit", venv.setting, env=variables).stdout.strip())

    return view


def test_the_view_has_nvccs_headers_and_torchs_libraries(view_of, venv, torches, tmp_path):
    torches.install(venv.see(tmp_path / "more").site, cuda="12.8")
    toolkit, nvidia = write_toolkit(tmp_path / "cuda", "12.9"), venv.site / "nvidia"
    touch(toolkit, "include/cuda_runtime.h", "lib64/libcudart.so", "lib64/stubs/libcuda.so")
    touch(nvidia, "cuda_runtime/include/cuda_runtime.h", "cuda_runtime/lib/libcudart.so.12")
    touch(nvidia, "cu13/include/other_major.h", "cudnn/include/__init__.py")
    touch(tmp_path / "more/nvidia", "cudnn/include/cudnn.h", "cudnn/lib/libcudnn.so.9")
    view = view_of(CUDA_HOME=toolkit)
    assert {path.name: path.resolve() for path in view.glob("include/*")} == {
        "cuda_runtime.h": toolkit / "include/cuda_runtime.h",
        "cudnn.h": tmp_path / "more/nvidia/cudnn/include/cudnn.h",
    }
    assert (view / "lib64/libcudart.so").resolve() == nvidia / "cuda_runtime/lib/libcudart.so.12"
    assert (view / "lib/libcudnn.so").exists()
    assert (view / "lib64/stubs/libcuda.so").resolve().is_relative_to(toolkit)
    touch(nvidia, "nccl/lib/libnccl.so.2")
    assert (view_of(CUDA_HOME=toolkit) / "lib64/libnccl.so").exists()


def test_a_conda_environment_lends_the_view_nothing_but_cuda(view_of, venv, torches):
    torches.install(venv.site, cuda="12.8")
    prefix = write_toolkit(venv.root, "12.8")
    touch(prefix, "targets/x86_64-linux/include/cuda.h", "include/cudnn.h", "include/zlib.h")
    touch(prefix, "include/curl/curl.h", "lib/libz.so.1", "lib/libcurl.so", "lib/libnccl.so.2")
    view = view_of()  # not activated
    assert {path.name for path in view.glob("include/*")} == {"cuda.h", "cudnn.h"}
    assert {path.name for path in view.glob("lib64/lib*")} == {"libnccl.so", "libnccl.so.2"}


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [("12.9 12.8 12.4", "12.8"), ("12.9 12.1 12.4", "12.4"), ("11.8 12.9", "12.9")],
)
def test_torchs_own_minor_is_preferred_and_then_an_older_one(
    view_of, venv, torches, tmp_path, versions, chosen
):
    torches.install(venv.site, cuda="12.8")
    on_path, *others = versions.split()
    write_toolkit(tmp_path, on_path)
    for version in others:
        write_toolkit(venv.site / f"nvidia/nvcc_{version}", version)
    assert view_of().name.startswith(f"cuda-{chosen}-")


def test_nvccs_host_compiler_is_cc_as_in_torch(venv, torches, tmp_path):
    torches.install(venv.site, cuda="13.0")
    write_toolkit(tmp_path, accepts="*gcc-11")
    older = write_script(tmp_path / "old/gcc-11", "")
    env = {"PATH": tmp_path / "bin", "CC": f"ccache {older} -pthread", "CXX": "/new/g++"}
    assert f"host compiler  {older} (accepted" in cli("plan", venv.setting, env=env).stdout


@pytest.fixture
def fetching(tiny, torches, wheelhouse, tmp_path):
    """A CUDA 13 torch, no toolkit that fits it, an empty cache, and an index that has one."""
    torches.install(tiny.target.site, cuda="13.0", abi=0)
    nvcc = write_toolkit(tmp_path / "made") / "bin/nvcc"
    (tmp_path / "index").mkdir()
    with zipfile.ZipFile(tmp_path / "index/cuda_toolkit-13.0.3-py3-none-any.whl", "w") as wheel:
        wheel.write(nvcc, "nvidia/cu13/bin/nvcc")
        info = "cuda_toolkit-13.0.3.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: cuda-toolkit\nVersion: 13.0.3"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    tiny.env = {
        **wheelhouse.environment(tmp_path, tmp_path / "index"),
        "CUDA_HOME": write_toolkit(tmp_path / "cuda-11", "11.8"),
        "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache",
    }
    return tiny


def has_fetched(tiny):
    return any(tiny.env["TORCH_EXT_BUILD_CACHE_DIR"].glob("v2-*/toolkits/*"))


def test_a_toolkit_is_fetched_once_and_only_for_a_build_that_fails_without_it(fetching):
    fetching.write().build(isolated=True)
    assert not has_fetched(fetching)
    log = fetching.write(NEEDS_CUDA).build(isolated=True).stderr
    assert "cuda-toolkit[nvcc,cccl" in log
    assert "MB on disk, under NVIDIA's licence" in log
    assert "fetching" not in fetching.build("-Ctorch.fetch-toolkit=off").stderr


@pytest.mark.parametrize(
    ("settings", "isolated"), [((), False), (("-Ctorch.fetch-toolkit=off",), True)]
)
def test_without_isolation_or_leave_nothing_is_fetched_and_the_command_is_given(
    fetching, settings, isolated
):
    message = fetching.write(NEEDS_CUDA).failure(*settings, isolated=isolated)
    assert "CUDA is off: nvcc is CUDA 11.8" in message
    assert not has_fetched(fetching)
    command = message.rpartition("run: torch-ext-build ")[2].split()
    view = cli(*command, env=fetching.env).stdout.strip()
    plan = cli("plan", "--json", fetching.target.setting, env=fetching.env).stdout
    assert json.loads(plan)["cuda"]["view"] == view


@pytest.mark.slow
def test_the_command_fetches_torchs_exact_minor_beside_another(fetching, torches, tmp_path):
    torches.install(fetching.target.site, cuda="13.9")
    env = {**fetching.env, "CUDA_HOME": "", "PATH": write_toolkit(tmp_path / "older") / "bin"}
    assert "/cuda-13.0-" in cli("toolkit", fetching.target.setting, env=env).stdout
    log = cli("toolkit", "--fetch", fetching.target.setting, env=env, status=2).stderr
    assert "fetching cuda-toolkit[nvcc,cccl,cudart,profiler,nvml]==13.9.*" in log


def test_a_fetch_that_fails_leaves_nothing_and_gives_the_command(fetching, offline):
    env = {"PIP_FIND_LINKS": offline["PIP_FIND_LINKS"]}
    message = fetching.write().failure("-Ctorch.fetch-toolkit=on", env=env)
    assert "fetching CUDA 13.0 failed (ERROR: No matching distribution" in message
    assert "torch-ext-build toolkit --fetch" in message
    assert not has_fetched(fetching)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "conda-forge"),
        ({"channel_alias": "http://localhost/m/"}, "http://localhost/m/conda-forge"),
        ({"custom_channels": {"conda-forge": "file:///m"}}, "file:///m/conda-forge"),
        ({"mirrored_channels": {"conda-forge": ["file:///a", "file:///b"]}}, "file:///a"),
        ({"channels": ["defaults", "file:///m/conda-forge/"]}, "file:///m/conda-forge"),
    ],
)
def test_condas_mirror_settings_choose_the_channel(settings, expected):
    assert channel_in(settings) == expected


def test_condas_variables_beat_its_files(tmp_path, monkeypatch):
    (tmp_path / ".condarc").write_text("channel_alias: file:///a\noffline: true\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", "file:///b")
    settings = conda_settings()
    assert (settings["channel_alias"], settings["offline"]) == ("file:///b", True)
    (tmp_path / ".condarc").write_text("channels: [")
    with pytest.raises(RuntimeError, match="condarc does not hold conda's settings"):
        conda_settings()


def test_a_project_that_plainly_needs_cuda_is_not_built_without_it_first(fetching):
    counts = f"""
        if "bdist_wheel" in sys.argv:
            print("built with", os.getenv("CUDA_HOME"), file=open("{fetching.root}/builds", "a"))
        options["ext_modules"] = []
        """
    fetching.write(counts, {"m.cpp": "#include <cuda_runtime.h>"}).build(isolated=True)
    (only_build,) = (fetching.root / "builds").read_text().splitlines()
    assert "/views/" in only_build


def test_a_header_that_the_toolkit_lacks_is_fetched_for_a_source_that_includes_it(
    fetching, tmp_path
):
    with zipfile.ZipFile(next((tmp_path / "index").iterdir()), "a") as wheel:
        wheel.writestr("nvidia/cu13/include/nvml.h", "#define NVML 7")
    fetching.env["CUDA_HOME"] = write_toolkit(tmp_path / "cuda-13")
    assert "fetching" not in fetching.write().build(isolated=True).stderr
    setup = "options['ext_modules'][0].include_dirs += [os.environ['CUDA_HOME'] + '/include']"
    fetching.write(
        setup, {"m.cpp": module(declarations="#include <nvml.h>\nstatic_assert(NVML == 7);")}
    )
    shutil.rmtree(fetching.out)
    assert "To fetch it, run: torch-ext-build toolkit --fetch" in fetching.failure()
    assert "fetching cuda-toolkit[nvml]==13.0.*" in fetching.build(isolated=True).stderr


def test_the_view_has_nvtxs_old_names_and_the_libraries_beside_torch(
    view_of, venv, torches, tmp_path
):
    root = torches.install(venv.site, cuda="13.0")
    touch(root, "lib/libcublas.so.13"), touch(venv.site, "nvidia/nvshmem/lib/nvshmem_uid.so.3")
    write(write_toolkit(tmp_path), {"include/nvtx3/nvToolsExt.h": "static int nvtxOne = 1;"})
    view = view_of()
    assert all((view / "lib64" / name).exists() for name in ("libcublas.so", "nvshmem_uid.so"))
    code = "#include <nvToolsExt.h>\nint one() { return nvtxOne; }"
    compile_library(tmp_path / "a.so", code, f"-I{view}/include", f"-L{view}/lib64", "-lnvToolsExt")


def test_condas_settings_are_read_from_its_own_folder_too(tmp_path, monkeypatch):
    write(tmp_path, {"condarc.d/site.yml": "channel_alias: http://localhost/site"})
    monkeypatch.setenv("CONDA_ROOT", str(tmp_path))
    monkeypatch.delenv("CONDA_CHANNEL_ALIAS", raising=False)
    assert conda_settings()["channel_alias"] == "http://localhost/site"
