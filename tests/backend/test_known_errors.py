"""Old sources build where a shim is exact, and other failures give their cause and cure."""

import re
import tarfile

import pytest

from backend.projects import Tiny, module
from backend.stacks import write
from backend.support import BACKEND, cli
from torch_ext_build.launcher.reasons import reason_in
from torch_ext_build.spec.known_errors import cure_for
from torch_ext_build.spec.pyproject import parse_toml

TABLE = parse_toml((BACKEND / "torch_ext_build/spec/known_errors.toml").read_text())["error"]
FIELDS = {name: "F" for entry in TABLE for name in re.findall(r"{(\w+)}", entry["cure"])}
FIELDS = {name: "F" for name in FIELDS if name not in ("module", "folder", "major", "minor")}
FIELDS = {name: "F" for name in FIELDS if name not in ("flag", "value")}
OLD = """
#include <THC/THC.h>
#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>
int width(const at::Tensor& x) {
  AT_CHECK(x.defined(), "undefined");
  return AT_DISPATCH_FLOATING_TYPES(x.type(), "width", [&] { return int(sizeof(scalar_t)); });
}
"""


@pytest.mark.slow
def test_what_torch_has_removed_is_given_back_and_the_summary_says_so(real_torch, tmp_path):
    value = 'PyModule_AddIntConstant(module, "width", width(at::empty({1}, at::kDouble)));'
    setup = """
        from torch.utils.cpp_extension import include_paths
        options["ext_modules"] = [
            extension(libraries=["torch_cpu"], include_dirs=include_paths(cuda=False))
        ]
        """
    tiny = Tiny(tmp_path / "tiny", real_torch, {"TORCH_EXT_BUILD_CUDA": "off"})
    log = tiny.write(setup, {"m.cpp": module(declarations=OLD, statements=value)}).install().stderr
    assert tiny.value("tiny._C.width") == "8"
    for name in ("tensor.type() in AT_DISPATCH", "AT_CHECK", "THC/THC.h", "include_paths()"):
        assert name in log


@pytest.mark.parametrize(
    ("error", "facts", "cure"),
    [
        ('k.cu(2): error: namespace "cub" has no member "LaneId"', "cuda13", "CUDA 13 has removed"),
        ("error   : Feature 'cp.async' requires .target sm_80 or higher", "", "min-arch=8.0"),
        ('error: no suitable conversion function from "const __half" to "float"', "", "NO_HALF"),
        ('error: more than one instance of overloaded function "lerp"', "cxx20", "C++20"),
        ("undefined reference to `void twice<float>(float*)'", "cuda13 kernels", "template-stub"),
        ("a.cpp:(.text+0x1): relocation truncated to fit: R_X86_64_PC32", "", "2 GiB"),
        ("m.cpp:3:8: error: 'THCState' does not name a type", "", "removed TH and THC"),
        ("m.c:2:10: fatal error: nvml.h: No such file or directory", "cuda", "To fetch it"),
        ("m.c:2:10: fatal error: cudnn.h: No such file or directory", "cuda", "NVIDIA's wheel"),
        ("m.c:2:10: fatal error: zlib.h: No such file", "is_checked_out", "development package"),
        ("g++: error: unrecognized command-line option '-mavx2'", "arm", "-mavx2 is for x86"),
        ("g++: error: unrecognized command-line option '-mavx2'", "", ""),
        ("cc1plus: error: unknown value 'haswell' for '-march'", "arm", "-march=haswell is not"),
        ("cc1plus: error: unknown value 'armv9.9-a' for '-march'", "arm", "too old"),
        ("cc1plus: error: '-fcf-protection=full' is not supported for this target", "arm", "x86"),
        ("error: pragma or attribute 'target(\"avx2\")' is not valid", "arm", "x86 only"),
        ("m.c:1:10: fatal error: immintrin.h: No such file", "arm is_checked_out", "x86 only"),
        ("ld: libe.so: error adding symbols: file in wrong format", "", "another CPU"),
        ("m.cpp:1:1: error: expected ';'", "cuda cuda13 kernels cxx20 is_checked_out", ""),
    ],
)
def test_a_known_error_gets_its_cure(error, facts, cure):
    conditions = {name: "" for entry in TABLE for name in entry.get("when", ())}
    found = cure_for(
        error, "build", **{**FIELDS, **conditions, **dict.fromkeys(facts.split(), "F")}
    )
    assert cure in found and bool(found) == bool(cure)


def test_the_reason_is_not_the_last_line():
    lines = ["ld: a.o: in function `f':", "a.cpp:(.text+0x1): relocation truncated to fit: R"]
    assert reason_in([*lines, "collect2: error: ld returned 1 exit status"]) == lines[1]
    assert (
        reason_in(["starting", "tool: cannot open x", "bye", "make: *** [all] Error 2"])
        == "tool: cannot open x"
    )


def test_an_unknown_error_names_the_tool_and_the_file(tiny):
    message = tiny.write(files={"m.cpp": "int f() { return nothing; }"}).failure()
    assert re.search(r"m\.cpp:1:\d+: error: .*nothing.*\n  \S+ failed to compile m\.cpp", message)
    script = {"gen.sh": "echo 'gen: cannot read the schema' >&2; echo bye; exit 3"}
    message = tiny.write("subprocess.check_call(['sh', 'gen.sh'])", script).failure()
    assert "gen: cannot read the schema\n  sh failed at setup.py, line" in message


def test_only_the_submodule_that_is_needed_is_blamed(tiny):
    modules = "".join(f'[submodule "{n}"]\npath = vendor/{n}\n' for n in ("aaa", "rules"))
    files = {".gitmodules": modules, "Makefile": "include vendor/rules/base.mk\nall:\n"}
    message = tiny.write("subprocess.check_call(['make'])", files).failure()
    assert "submodule vendor/rules is empty" in message and "aaa" not in message


def test_an_sdist_without_its_sources_points_to_its_repository(tiny, tmp_path):
    (tiny.write().root / "m.cpp").unlink()
    home = "Name: tiny\nVersion: 1.0\nHome-page: https://git.example.org/me/tiny\n"
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(write(tiny.root, {"PKG-INFO": home}), "tiny-1.0")
    words = ["wheel", sdist.name, "-o", tiny.out, "--no-isolation", tiny.target.setting]
    assert "git+https://git.example.org/me/tiny@TAG" in cli(*words, env=tiny.env, status=2).stderr


def test_install_reports_the_abi_flag_and_the_log_and_not_our_own_runpath(stack):
    log = stack.install("-e", stack.project("ops")).stderr
    assert "added -D_GLIBCXX_USE_CXX11_ABI=0, as torch 2.8.0 needs" in log and "RUNPATH" not in log
    assert "1 file" in log and str(next(stack.cache.glob("*/logs/ops-*"))) in log
