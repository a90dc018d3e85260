"""The import guard, as built wheels hold it, under stand-in torches."""

import json

import pytest

from backend.standins import compile_library, write_toolkit
from backend.support import Venv
from torch_ext_build.builder.request import Request
from torch_ext_build.payload import guard_source
from torch_ext_build.spec.variant import Variant, identity
from torch_ext_build.wheel.stamp import stamp_text


@pytest.fixture
def build(venv, torches, tmp_path):
    """Installs a guarded package as a build for that torch would."""

    def build_for(version, *, archs="8.0", cuda_code=False, **torch):
        torches.install(venv.site, version, **torch)
        config = {"torch.python": str(venv.python), "torch.archs": archs}
        config["torch.cuda-home"] = str(write_toolkit(tmp_path / "cuda", torch.get("cuda", "13.0")))
        plan = Request.from_command(config, tmp_path).plan()
        built = plan.cuda.archs if plan.cuda and cuda_code else ()
        variant = Variant(identity(plan.torch), bool(built), built)
        (venv.site / "package").mkdir()
        (venv.site / "package/_torch_guard.py").write_bytes(guard_source())
        stamp = stamp_text("my-package", variant, {}, plan, None)
        (venv.site / "package/_torch_stamp.json").write_text(stamp)
        (venv.site / "package/__init__.py").write_text("from . import _torch_guard\n")

    return build_for


def import_error(venv: Venv, code="import package"):
    stderr = venv.execute(code, status=1).stderr
    assert stderr.count("Traceback") == 1
    return stderr.partition("\nImportError: ")[2]


@pytest.mark.parametrize(
    ("built", "running", "why"),
    [
        ({"version": "2.8.0"}, {"version": "2.9.0"}, "changes with every minor release"),
        ({"version": "2.10.0"}, {"version": "2.1.0"}, "changes with every minor release"),
        ({"version": "2.6.0+cu124", "abi": 0}, {"version": "2.6.0+cu126"}, "was 0 and is now 1"),
        ({"version": "2.9.0.dev20250801"}, {"version": "2.9.0.dev20250802"}, "development build"),
        ({"version": "2.9.0"}, {"version": "2.9.0a0+50eac81"}, "development build"),
        ({"version": "2.9.0a0+nv"}, {"version": "2.9.0a0+nv", "commit": "f00"}, "now f00"),
        (
            {"version": "2.8.0a0+1111111111.nv25.05", "commit": "Unknown"},
            {"version": "2.8.0a0+git2222222", "commit": "Unknown"},
            "commit 1111111111, now 2222222",
        ),
        (
            {"version": "2.9.0+cu128", "cuda": "12.8", "cuda_code": True},
            {"version": "2.9.0+cu130", "cuda": "13.0"},
            "that torch had CUDA 12.8 and this one has CUDA 13.0",
        ),
    ],
)
def test_another_torch_is_one_import_error_with_both_versions_and_the_cure(
    build, venv, torches, built, running, why
):
    build(**built)
    torches.install(venv.site, **running)
    message = import_error(venv)
    assert f"built for torch {built['version']}, but torch {running['version']} is" in message
    assert why in message
    assert "-m pip install --no-cache-dir --force-reinstall --no-deps ." in message
    assert "--no-cache --reinstall --no-deps ." in message
    assert import_error(venv, "import torch, package") == message


@pytest.mark.parametrize(
    ("built", "running"),
    [
        ({"version": "2.8.0"}, {"version": "2.8.1", "commit": "f00"}),
        ({"version": "2.9.0a0+nv"}, {"version": "2.9.0a0+nv"}),
        ({"version": "2.9.0+cu128", "cuda": "12.8"}, {"version": "2.9.0+cpu"}),
        (
            {"version": "2.8.0+cu126", "cuda": "12.6", "cuda_code": True},
            {"version": "2.8.0+cu128", "cuda": "12.8"},
        ),
    ],
)
def test_a_torch_that_fits_is_accepted(build, venv, torches, built, running):
    build(**built)
    torches.install(venv.site, **running)
    assert venv.execute("import package, sys; print('torch' in sys.modules)").stdout == "True\n"


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20src", "dir_info": {"editable": True}}, "-e '/my src'"),
        (
            {
                "url": "file:///r",
                "vcs_info": {"vcs": "git", "commit_id": "1f"},
                "subdirectory": "s",
            },
            "'git+file:///r@1f#subdirectory=s'",
        ),
        ({"url": "file:///p-1.tar.gz", "archive_info": {}}, "file:///p-1.tar.gz"),
        ({"url": "file:///p-1-py3-none-any.whl", "archive_info": {}}, "."),
    ],
)
def test_the_rebuild_command_names_the_source_that_was_installed(
    build, venv, torches, origin, source
):
    build("2.8.0")
    record = venv.site / "my_package-1.dist-info"
    record.mkdir()
    (record / "direct_url.json").write_text(json.dumps(origin))
    torches.install(venv.site, "2.9.0")
    assert f"--force-reinstall --no-deps {source}\n" in import_error(venv)


def test_the_stamp_says_why_cuda_is_off(build, venv):
    build("2.8.0+cpu", cuda_code=True)
    stamp = venv.stamp("package")
    reason = stamp["cuda"].pop("reason")
    assert "torch 2.8.0+cpu was built without CUDA" in reason
    assert stamp["cuda"] == {"enabled": False, "archs": [], "toolkit": None}
    assert (stamp["format"], stamp["torch"]["cxx11_abi"]) == (1, True)
    assert "--no-cache-dir" in stamp["rebuild"]
    assert (
        reason in venv.execute("import package; package._torch_guard.check_device()", status=1).text
    )


GPU_CHECK = """
import package, torch
for gpu in [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]:
    torch.cuda.gpus[:] = [gpu]
    try:
        package._torch_guard.check_device()
        print("%d.%d" % gpu, end=" ")
    except RuntimeError:
        pass
"""


@pytest.mark.parametrize(
    ("archs", "runs_on"),
    [
        ("8.0 9.0a+PTX", "8.0 8.9 9.0"),
        ("8.6+PTX", "8.9 9.0 10.0 10.3 12.0"),
        ("10.0f+PTX", "10.0 10.3"),
        ("10.0a", "10.0"),
    ],
)
def test_the_guard_knows_which_gpus_can_run_the_built_code(build, venv, archs, runs_on):
    build("2.9.0", cuda="13.0", cuda_code=True, archs=archs)
    assert venv.execute(GPU_CHECK).stdout.strip() == runs_on


def test_a_loaded_binary_must_have_code_for_the_gpu_though_its_neighbour_has(build, venv):
    build("2.9.0", cuda="13.0", cuda_code=True, archs="8.0 9.0")
    stamp = venv.stamp("package")
    stamp["binaries"] = {"a.so": {"archs": ["8.0", "9.0"]}, "b.so": {"archs": ["9.0"]}}
    (venv.site / "package/_torch_stamp.json").write_text(json.dumps(stamp))
    a, b = (compile_library(venv.site / "package" / name, "") for name in stamp["binaries"])
    code = "import ctypes, package, torch; torch.cuda.gpus.append((8, 0)); ctypes.CDLL('{}'); "
    code += "package._torch_guard.check_device()"
    venv.execute(code.format(a))
    assert (
        "b.so was built for GPU architectures 9.0," in venv.execute(code.format(b), status=1).text
    )


def test_a_gpu_without_code_is_named_beside_the_built_architectures(build, venv):
    build("2.9.0", cuda="13.0", cuda_code=True, archs="8.0 9.0")
    start = "import package, torch; torch.cuda.gpus.append((10, 0)); "
    expected = "built for GPU architectures 8.0 9.0, but Some GPU is 10.0"
    error = venv.execute(start + "package._torch_guard.check_device(0)", status=1).stderr
    assert expected in error
    assert "TORCH_EXT_BUILD_ARCHS='8.0 9.0 10.0' " in error
    assert expected in venv.execute(start + "[call() for call in torch.cuda.queued]").stderr
