"""What a second build compiles, with the real nvcc, ccache and torch's own BuildExtension."""

import re

import pytest

from backend.projects import KERNEL, Tiny, cuda_extension, module
from backend.support import append, edit
from matrix.binaries import gpu_code_in

# Only the pass for one GPU reads this header.
FILES = {
    "k.cu": '#if __CUDA_ARCH__ == 900\n#include "hopper.h"\n#else\n#define FACTOR 2\n#endif\n'
    + KERNEL.replace("2;", "FACTOR;"),
    "hopper.h": "#define FACTOR 3\n",
    "small.cpp": "int small() { return 1; }\n",
}
SETUP = cuda_extension("small.cpp", "k.cu")


@pytest.fixture
def tiny(tiny, tmp_path):
    caches = {"CCACHE_DIR": tmp_path / "ccache", "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache"}
    tiny.env = {**tiny.env, **caches, "TORCH_EXT_BUILD_ARCHS": "8.0 9.0"}
    tiny.env["SOURCE_DATE_EPOCH"] = "1700000000"
    return tiny.write(SETUP, FILES)


def compiled(log):
    return re.findall(r"\[\d+/\d+\] .* -c \S*/(\S+) -o", log)


def test_nvcc_hits_in_another_folder_until_a_header_of_one_gpus_code_changes(tiny, tmp_path):
    assert "0 of 3 files from ccache" in tiny.install().stderr
    first = tiny.binary.read_bytes()
    env = {**tiny.env, "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "other-cache"}
    twin = Tiny(tmp_path / "far/copy", tiny.target, env).write(SETUP, FILES)
    assert "3 of 3 files from ccache" in twin.install().stderr
    assert twin.binary.read_bytes() == first
    assert gpu_code_in(twin.binary) == {"sm_80", "sm_90"}
    twin.install(env={"CCACHE_DISABLE": "1"})
    assert twin.binary.read_bytes() == first
    edit(twin.root / "hopper.h", "3", "5")
    assert "2 of 3 files from ccache" in twin.install().stderr
    assert twin.binary.read_bytes() != first


def test_a_folder_compiles_the_longest_first_and_then_only_what_was_edited(tiny):
    assert compiled(tiny.build("-v", "-Ctorch.jobs=1").stderr) == ["k.cu", "m.cpp", "small.cpp"]
    append(tiny.root / "small.cpp", "int more;")
    assert "2 of 3 files from ccache" in tiny.build().stderr


def test_nvccs_own_variable_and_its_host_pass_count(tiny):
    kernel = "#ifndef __CUDA_ARCH__\nint width() { return WIDTH; }\n#endif\n" + KERNEL
    source = module("_C", "int width();", 'PyModule_AddIntConstant(module, "width", width());')
    tiny.write(cuda_extension("k.cu"), {"k.cu": kernel, "m.cpp": source})
    for width in ("16", "32"):
        tiny.install("-Ctorch.archs=8.0", env={"NVCC_APPEND_FLAGS": f"-DWIDTH={width}"})
        assert tiny.value("tiny._C.width") == width


def test_nvcc_hits_with_any_number_of_threads(tiny):
    for threads, hits in ((["--threads", "4"], 0), (["-t2"], 2), ([], 2)):
        tiny.write(cuda_extension("k.cu", extra_compile_args={"cxx": [], "nvcc": threads}), FILES)
        assert f"{hits} of 2 files from ccache" in tiny.build().stderr
