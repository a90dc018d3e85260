"""`torch-ext-build check` on small, really linked binaries."""

import errno
import json
import mmap
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from backend.standins import compile_library
from backend.support import cli, only, unpack
from torch_ext_build._util.errors import BuildError
from torch_ext_build.elf.reader import SharedObject

USES_TORCH = """
#include <ATen/ATen.h>
void use() { c10::detail::torchCheckFail("", "", 0, std::string()); }
__attribute__((constructor)) void must_never_run() { __builtin_trap(); }
"""


@pytest.fixture
def link(torches, tmp_path):
    def link_extension(path, code=USES_TORCH, *flags, abi=1):
        torch = torches.install(tmp_path / "builder", abi=abi)
        own = [f"-I{torch}/include", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", torch / "lib/libc10.so"]
        return compile_library(path, code, *own, *flags)

    return link_extension


@pytest.fixture
def check(venv):
    def findings(*arguments, status):
        report = json.loads(cli("check", "--json", venv.setting, *arguments, status=status).stdout)
        assert report["ok"] is (status == 0)
        return {binary["name"]: binary["findings"] for binary in report["binaries"]}

    return findings


@pytest.mark.parametrize("abi", [0, 1])
def test_a_wheel_is_judged_by_its_symbols_and_not_by_its_label(link, venv, torches, tmp_path, abi):
    binary = link(tmp_path / "_C.so", abi=abi)
    wheel = tmp_path / f"dist/2.8/p-1+cxx11abi{'FALSE' if abi else 'TRUE'}-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(binary, "p/_C.so")
    torches.install(venv.site, abi=abi)
    assert "1 of 1 binaries fit torch 2.8.0" in cli("check", venv.setting, wheel).stdout
    torches.install(venv.site, abi=1 - abi)
    text = cli("check", venv.setting, wheel, status=1).stdout
    assert f"FAIL  {wheel}: p/_C.so" in text
    assert cli("check", venv.setting, tmp_path / "dist", status=1).stdout == text
    assert f"abi: it was compiled with _GLIBCXX_USE_CXX11_ABI={abi} and torch 2.8.0 with" in text
    assert "c10::detail::torchCheckFail(char const*, char const*, unsigned int, std::" in text


def test_a_symbol_of_another_release_is_demangled(link, check, venv, torches, tmp_path):
    torches.install(venv.site)
    code = "namespace at { void newer(int); } void use() { at::newer(1); }"
    ((finding,),) = check(link(tmp_path / "_C.so", code), status=1).values()
    assert (finding["cause"], finding["details"]) == ("torch-version", ["at::newer(int)"])


def test_symbols_that_are_weak_or_come_from_a_neighbour_are_no_alarm(
    link, check, venv, torches, tmp_path
):
    torches.install(venv.site)
    neighbour = link(tmp_path / "libops.so", "namespace at { void own() {} }")
    code = """namespace at { void own(); __attribute__((weak)) void maybe(); }
              void use() { at::own(); at::maybe(); }"""
    binary = link(tmp_path / "_C.so", code, neighbour, "-Wl,-rpath,$ORIGIN")
    assert list(check(binary, status=0).values()) == [[]]


@pytest.mark.parametrize(
    ("library", "torch_cuda", "expected"),
    [
        ("libcudart.so.13", "12.8", "links the CUDA 13 runtime, and torch 2.8.0 has CUDA 12.8"),
        ("libcudart.1a2b3c4d.so.11", "12.8", "links the CUDA 11 runtime"),
        ("libc10_cuda.so", None, "needs libc10_cuda.so, which torch 2.8.0 lacks"),
    ],
)
def test_a_cuda_misfit_is_named(
    link, check, venv, torches, tmp_path, library, torch_cuda, expected
):
    torches.install(venv.site, cuda=torch_cuda)
    binary = link(tmp_path / "_C.so", USES_TORCH, compile_library(tmp_path / "lib" / library, ""))
    ((finding,),) = check(binary, status=1).values()
    assert finding["cause"] == "cuda"
    assert expected in finding["message"]


def test_a_stamp_tells_of_another_torch_though_every_symbol_resolves(
    link, check, venv, torches, tmp_path
):
    torches.install(venv.site, "2.9.0")
    binary = link(tmp_path / "p/_C.so")
    stamp = binary.with_name("_torch_stamp.json")
    stamp.write_text(json.dumps({"format": 1, "torch": {"version": "2.8.0"}}))
    ((finding,),) = check(binary, status=1).values()
    assert "built for torch 2.8.0, not 2.9.0" in finding["message"]
    for damaged in ("{", "[]", "[" * 200_000):
        stamp.write_text(damaged)
        ((finding,),) = check(binary, status=1).values()
        assert finding["cause"] == "unreadable"


def test_another_pybind11_is_a_warning(link, check, venv, torches, tmp_path):
    bindings = torches.install(venv.site) / "lib/libtorch_python.so"
    binary = link(tmp_path / "_C.so", 'auto id = "__pybind11_internals_v5_gcc__";', bindings)
    ((finding,),) = check(binary, status=0).values()
    assert (finding["cause"], finding["fatal"]) == ("pybind11", False)


def test_a_whole_environment_is_checked_without_importing_anything(
    link, check, venv, torches, tmp_path
):
    (torches.install(venv.site) / "__init__.py").write_text("import os; os.abort()")
    compile_library(venv.site / "unrelated/_C.so", "int x;")
    (venv.site / "unrelated/libscript.so").write_text("INPUT(libc.so.6)")
    good = link(venv.site / "good/_C.so", USES_TORCH, "-Wl,-rpath,/home/builder/lib:$ORIGIN")
    ((warning,),) = check("--installed", status=0).values()
    assert (warning["cause"], warning["details"]) == ("runpath", ["/home/builder/lib"])
    assert check(good, status=0)[str(good)] == [warning]

    link(venv.site / "top_level.so", abi=0)
    checkout = tmp_path / "checkout"
    for folder in ("editable", "build/stale"):
        (checkout / folder).mkdir(parents=True)
        shutil.copy(venv.site / "top_level.so", checkout / folder / "_C.so")
    (venv.site / "editable-1.dist-info").mkdir()
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    (venv.site / "editable-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    causes = {name: found[0]["cause"] for name, found in check("--installed", status=1).items()}
    assert causes == {"good/_C.so": "runpath", "top_level.so": "abi", "editable/_C.so": "abi"}


def test_input_that_is_no_binary_gets_a_message(link, check, venv, torches, tmp_path):
    torches.install(venv.site)
    binary = link(tmp_path / "_C.so")
    for content in (binary.read_bytes()[:2000], b"\x7fELF\x02\x01", b"text", b""):
        binary.write_bytes(content)
        assert check(binary, status=1)[str(binary)][0]["cause"] == "unreadable"
    wheel = binary.rename(tmp_path / "p.whl")
    assert "is not a readable wheel" in cli("check", venv.setting, wheel, status=2).stderr
    sdist = wheel.rename(tmp_path / "p-1.0.tar.gz")
    assert f"torch-ext-build wheel {sdist}" in cli("check", venv.setting, sdist, status=1).stdout
    assert "does not exist" in cli("check", venv.setting, binary, status=2).stderr
    assert "nothing to check" in cli("check", venv.setting, status=2).stderr


@pytest.mark.parametrize(("offset", "value"), [(10, 9), (8, 1)], ids=["deflate64", "encrypted"])
def test_a_wheel_that_python_cannot_read_gets_a_message(venv, torches, tmp_path, offset, value):
    torches.install(venv.site)
    wheel = tmp_path / "p.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("p/_C.so", "")
    data = bytearray(wheel.read_bytes())
    data[archive.start_dir + offset] = value
    wheel.write_bytes(data)
    assert "is not a readable wheel" in cli("check", venv.setting, wheel, status=2).stderr


def test_a_library_that_cannot_be_mapped_is_not_taken_for_one_without_symbols(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(BuildError, match="ulimit -v"):
        SharedObject(Path(sys.executable))


def test_a_wheel_for_another_python_fails_though_it_uses_no_torch(tiny):
    plain = {"m.cpp": 'extern "C" void* PyInit__C() { return nullptr; }'}
    tiny.write("options['ext_modules'] = [Extension('tiny._C', ['m.cpp'])]", plain)
    tiny.build("-Ctorch.audit=warn")
    wheel = only(tiny.out, "*.whl")
    cli("check", wheel, tiny.target.setting)
    unpack(wheel, folder := tiny.out / "files")
    module = only(folder, "tiny/*.so")
    shutil.copy(module, module.with_name(re.sub(r"-3\d+", "-39", module.name)))
    cli("check", folder, tiny.target.setting)
    module.unlink()
    assert "a module for cpython-39" in cli("check", folder, tiny.target.setting, status=1).stdout
    other = wheel.rename(wheel.with_name(re.sub(r"cp3\d+", "cp39", wheel.name)))
    assert "tagged cp39-cp39-" in cli("check", other, tiny.target.setting, status=1).stdout
