"""Overrides, of packages' requirements and of the libraries that torch pins."""

import zipfile

import pytest

from backend.stacks import write
from backend.standins import compile_library
from backend.support import Venv, append, edit, only
from support.manual import manual_block

LIBRARY = "nvidia/cu13/lib/libcublas.so.13"


def test_an_override_replaces_or_cancels_what_wheels_and_sources_require(stack):
    stack.pure_wheel("lib"), stack.pure_wheel("lib", version="2")
    stack.pure_wheel("old", "lib<2", "absent"), stack.sdist("ops", "lib<2", "absent", "torch>=9")
    cancelled = [f"{name}; sys_platform == 'never'" for name in ("absent", "torch")]
    table = f"[tool.uv]\noverride-dependencies = {cancelled}\n"
    table += '[tool.torch-ext-build]\noverrides = ["lib>=2"]'
    write(stack.root, {"pyproject.toml": table})
    stack.install("old>=0", "ops>=0")
    assert stack.versions() == {"torch": "2.8.0", "lib": "2", "old": "1.0", "ops": "1.0"}
    assert "nothing to install" in stack.install("old>=0", "ops>=0").stderr


@pytest.mark.slow
def test_repair_repeats_a_builds_overrides(stack, torches):
    stack.install(stack.project("ops", "absent"), "--override", "absent; os_name == 'never'")
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.command("repair", "--yes")
    assert stack.value("ops") == 0


def test_torch_itself_is_never_overridden(stack):
    stack.pure_wheel("torch", version="2.9.0")
    assert "never changed here" in stack.install("--override", "torch==2.9.0", status=2).text


def library_wheel(stack, version, functions, name=LIBRARY):
    code = "".join(f'extern "C" int {each}() {{ return {version}; }}' for each in functions)
    library = compile_library(stack.root / f"lib{version}" / name.rpartition("/")[2], code)
    wheel = stack.pure_wheel("nvidia-cublas", version=str(version), files=["nvidia/cu13/a.txt"])
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.write(library, name)
    return wheel


@pytest.fixture
def pinned(stack):
    """A torch that pins version 1 of a library, and finds it by an RPATH, as the real one does."""
    site = stack.target.site
    stack.target.pip("install", library_wheel(stack, 1, ["cublasOld"]))
    code = 'extern "C" int cublasOld(); extern "C" int call() { return cublasOld(); }'
    rpath = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../../nvidia/cu13/lib"
    compile_library(site / "torch/lib/libtorch_cuda.so", code, site / LIBRARY, rpath)
    append(
        site / "torch/__init__.py",
        "call = ctypes.CDLL(__path__[0] + '/lib/libtorch_cuda.so', 256).call\n",
    )
    edit(only(site, "torch-*-info") / "METADATA", "Name:", "Requires-Dist: nvidia-cublas==1\nName:")
    return stack


def version_in_torch(venv):
    return int(venv.execute("import torch; print(torch.call())").stdout)


@pytest.mark.slow
def test_a_package_is_loaded_with_the_library_that_overrides_torchs(pinned):
    library_wheel(pinned, 2, ["cublasOld", "cublasNew"])
    ops = pinned.project("ops", setup="ext.extra_compile_args = ['-DVALUE=cublasNew()']")
    edit(ops / "m.cpp", "PyMODINIT_FUNC", 'extern "C" int cublasNew();\nPyMODINIT_FUNC')
    assert "--override" in pinned.install(ops, status=2).text
    assert "--override" in pinned.install("nvidia-cublas==2", status=2).text
    pinned.install(ops, "--override", "nvidia-cublas>=2")
    assert version_in_torch(pinned.target) == 2
    assert pinned.target.execute("import torch, ops._C as m; print(m.value)").stdout == "2\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("functions", "name", "cause"),
    [
        (["cublasNew"], LIBRARY, "undefined symbol: cublasOld"),
        (["cublasOld"], f"{LIBRARY}0", "lacks"),
    ],
)
def test_a_library_that_torch_cannot_load_is_not_installed(pinned, functions, name, cause):
    library_wheel(pinned, 2, functions, name)
    assert cause in pinned.install("--override", "nvidia-cublas>=2", status=2).text
    assert version_in_torch(pinned.target) == 1


def test_nor_is_one_that_torch_would_not_load(pinned, tmp_path):
    library_wheel(pinned, 2, ["cublasOld"])
    pinned.target = Venv.create(tmp_path / "layer").see(pinned.target.site)
    message = pinned.install("--override", "nvidia-cublas>=2", status=2).text
    assert "torch would go on loading" in message and "the environment that has torch" in message


def test_a_library_that_torch_does_not_pin_changes_when_it_is_named(pinned):
    edit(only(pinned.target.site, "torch-*-info") / "METADATA", "nvidia-cublas==1", "nvidia-cublas")
    library_wheel(pinned, 2, ["cublasOld"])
    assert (
        "never changed" in pinned.install(pinned.pure_wheel("a", "nvidia-cublas>1"), status=2).text
    )
    pinned.install("nvidia-cublas==2")
    assert version_in_torch(pinned.target) == 2


def test_the_manuals_overrides(pinned):
    write(pinned.root, {"pyproject.toml": manual_block("install.md", "overrides =")})
    library_wheel(pinned, 14, ["cublasOld"])
    pinned.install(pinned.pure_wheel("user", "triton"))
    assert version_in_torch(pinned.target) == 14


def test_an_override_holds_for_the_users_own_files_and_may_be_for_one_package(stack):
    stack.pure_wheel("lib"), stack.pure_wheel("lib", version="2"), stack.pure_wheel("old", "gone")
    scoped = "exclude-dependencies = ['absent', { package.name = 'old', dependencies = ['gone'] }]"
    write(stack.root, {"r.txt": "lib==1.0\nabsent\nold", "pyproject.toml": f"[tool.uv]\n{scoped}"})
    stack.install("-r", "r.txt", "--override", "lib==2")
    assert stack.versions() == {"torch": "2.8.0", "lib": "2", "old": "1.0"}
