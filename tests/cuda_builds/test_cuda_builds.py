"""What nvcc really put into the wheel, as cuobjdump and the loader see it."""

import json
import shutil

import pytest

from backend.projects import FIND_TORCH, KERNEL, cuda_extension, module
from backend.support import cli, only, run, runpath_of
from matrix.binaries import gpu_code_in
from torch_ext_build.elf.reader import SharedObject

SPLIT_KERNEL = {
    "k.cu": "extern __device__ float half(float);\n" + KERNEL.replace("*x *= 2", "*x = half(*x)"),
    "d.cu": "__device__ float half(float x) { return x / 2; }",
}
FOR_90 = "-gencode=arch=compute_90,code=sm_90"
RM = ("-exec", "rm", "-r", "{}", "+")


def archs_of(tiny):
    return " ".join(tiny.target.stamp("tiny")["cuda"]["archs"])


def test_the_reader_of_device_code_agrees_with_nvccs_flags(tiny, tmp_path):
    view = cli("toolkit", tiny.target.setting, env=tiny.env).stdout.strip()
    (tmp_path / "k.cu").write_text(KERNEL)
    pairs = [("80", "sm_86"), ("90a", "sm_90a"), ("100f", "sm_100"), ("120", "compute_120")]
    flags = [f"-gencode=arch=compute_{virtual},code={code}" for virtual, code in pairs]
    run(f"{view}/bin/nvcc", "-shared", "-Xcompiler=-fPIC", *flags, "k.cu", cwd=tmp_path)
    expected = {("sm", 86, ""), ("sm", 90, "a"), ("sm", 100, "f"), ("compute", 120, "")}
    assert SharedObject(tmp_path / "a.out").device_code >= expected
    # nvcc -shared also links a stub for the device, with the machine code of each entry.
    assert {code[1] for code in SharedObject(tmp_path / "a.out").device_code} == {86, 90, 100, 120}


def test_a_projects_own_flags_keep_their_ptx_beside_an_images_list(tiny):
    setup = cuda_extension("k.cu", extra_compile_args={"nvcc": ["-arch=sm_80"]})
    tiny.write(setup, {"k.cu": KERNEL}).install(env={"TORCH_CUDA_ARCH_LIST": "9.0"})
    assert (gpu_code_in(tiny.binary), archs_of(tiny)) == ({"sm_80", "compute_80"}, "8.0+PTX")
    assert runpath_of(tiny.binary) == ["$ORIGIN/../torch/lib", "$ORIGIN/../nvidia/cu13/lib"]


@pytest.mark.parametrize(
    ("nvcc", "link", "settings", "expected"),
    [
        ([FOR_90], [], [], "9.0"),
        ([FOR_90], [FOR_90], ["-Ctorch.archs=8.0", "-Ctorch.min-arch=8.0"], "8.0"),
        (["-dlto", "-arch=sm_80"], ["-dlto", "-arch=sm_80"], ["-Ctorch.archs=8.0 8.6"], "8.0 8.6"),
    ],
    ids=["the project's", "the setting's", "link-time optimisation"],
)
def test_a_device_link_is_for_its_objects(tiny, nvcc, link, settings, expected):
    flags = {"nvcc": ["-rdc=true", *nvcc], "nvcc_dlink": ["-dlink", *link]}
    tiny.write(cuda_extension("k.cu", "d.cu", extra_compile_args=flags), SPLIT_KERNEL)
    tiny.install(*settings, env={"TORCH_CUDA_ARCH_LIST": "7.5 9.0"})
    machine_code = {name for name in gpu_code_in(tiny.binary) if name.startswith("sm_")}
    assert machine_code == {f"sm_{arch.replace('.', '')}" for arch in expected.split()}
    assert archs_of(tiny) == expected


def test_a_projects_default_list_beats_our_guess(tiny):
    setup = cuda_extension("k.cu", before="os.environ.setdefault('TORCH_CUDA_ARCH_LIST', '9.0')")
    tiny.write(setup, {"k.cu": KERNEL}).install()
    assert gpu_code_in(tiny.binary) == {"sm_90"}


def test_an_nvcc_that_the_user_names_for_torch_still_gets_the_architectures(tiny):
    env = {"PYTORCH_NVCC": shutil.which("nvcc"), "TORCH_CUDA_ARCH_LIST": "8.6"}
    tiny.write(cuda_extension("k.cu"), {"k.cu": KERNEL}).install(env=env)
    assert gpu_code_in(tiny.binary) == {"sm_86"}


def test_a_setup_py_that_asks_the_gpu_gets_the_planned_one_and_links_the_drivers_stub(tiny):
    asks = "assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 9)"
    source = module(declarations="#include <cuda.h>", statements='if (getenv("X")) cuInit(0);')
    tiny.write(cuda_extension(before=asks, libraries=["cuda"]), {"m.cpp": source})
    log = tiny.install("-Ctorch.archs=8.9", "-Ctorch.cuda=on").stderr
    assert "calls torch.cuda.get_device_capability(), and there is no GPU: answered (8, 9)" in log
    assert "the audit against torch 2.14.1+cu130 passed" in log
    assert "libcuda.so.1" in SharedObject(tiny.binary).needed
    # It calls CUDA, and has no device code of its own.
    assert (tiny.target.stamp("tiny")["cuda"]["enabled"], archs_of(tiny)) == (True, "")


def test_with_cuda_on_a_wheel_without_cuda_code_is_an_error(tiny):
    assert "but the wheel has no CUDA code" in tiny.write().failure("-Ctorch.cuda=on")


def test_find_package_torch_passes_with_cudnn_nccl_cublas_and_the_stub(tiny):
    tiny.write(None, FIND_TORCH).install("-Ctorch.archs=8.0")
    assert gpu_code_in(tiny.binary) == {"sm_80"}
    assert [entry for entry in runpath_of(tiny.binary) if not entry.startswith("$ORIGIN/")] == []
    assert json.loads(cli("check", "--json", tiny.target.setting, only(tiny.out, "*")).stdout)["ok"]


def test_a_toolkit_without_cccl_is_named(tiny, tmp_path):
    home = json.loads(cli("plan", "--json", tiny.target.setting, env=tiny.env).stdout)["cuda"][
        "home"
    ]
    run("cp", "-rsL", home, tmp_path / "cuda")
    run("find", tmp_path / "cuda", "(", "-name", "nv", "-o", "-name", "cccl", ")", "-prune", *RM)
    tiny.write(cuda_extension("k.cu"), {"k.cu": KERNEL})
    assert "lacks the CCCL headers" in tiny.failure(env={"CUDA_HOME": tmp_path / "cuda"})


def test_cmake_finds_nvcc_when_cc_names_gcc(tiny):
    # nvcc then links with the g++ beside its host compiler.
    setup = "'bdist_wheel' in sys.argv and subprocess.run(['cmake', '-B', 'k'], check=True)"
    tiny.write(setup, {"CMakeLists.txt": "cmake_minimum_required(VERSION 3.25)\nproject(k CUDA)\n"})
    log = tiny.build("-v", "-Ctorch.cuda=optional", "-Ctorch.archs=8.0", env={"CC": "gcc"}).text
    assert "Detecting CUDA compiler ABI info - done" in log
