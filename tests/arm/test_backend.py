"""torch-ext-build under the real Python, torch, nvcc and gcc for Arm."""

import json
import re
import shutil
import tarfile

import pytest

from arm.system import CPU_TORCH, CUDA_TORCH, command, copy_of, on_arm
from backend.projects import CMAKE, Tiny, cuda_extension, module
from backend.stacks import write
from backend.standins import compile_library
from backend.support import cli, edit, only, run, runpath_of

ARCHS = "-Ctorch.archs=9.0a 10.0a"
# char is unsigned on Arm, in a kernel too.
KERNEL = """
__global__ void twice(float* x) { static_assert(char(-1) > 0); *x *= 2; }
void go(float* x) { twice<<<1, 1>>>(x); }
"""
REPORT = """int runtime = 0, cublas = 0;
cudaRuntimeGetVersion(&runtime);
cublasGetProperty(MAJOR_VERSION, &cublas);
PyModule_AddIntConstant(module, "majors", runtime / 1000 * 100 + cublas);"""
IMPORT = "import torch, tiny._C; print(tiny._C.majors)"


def with_kernel(work, venv, header):
    files = {"k.cu": KERNEL, "m.cpp": module(declarations=header, statements=REPORT)}
    return Tiny(work / "tiny", venv, {}).write(cuda_extension("k.cu", libraries=["cublas"]), files)


def test_the_plan_has_the_toolkit_for_arm_servers(venv):
    plan = command(venv, "plan").stdout
    assert f"{CUDA_TORCH}+cu130" in plan and "(imported)" in plan
    assert re.search(r"architectures .*9\.0.*10\.0", plan)
    view = command(venv, "toolkit").stdout.strip()
    for name in ("libexec/nvcc", "nvvm/bin/cicc", "lib64/libcudart.so", "lib64/stubs/libcuda.so"):
        assert "AArch64" in run("readelf", "-h", f"{view}/{name}").stdout
    assert run("ls", f"{view}/targets").stdout == "sbsa-linux\n"


def test_arms_own_nvcc_and_gcc_build_a_wheel_that_is_checked_and_loads(work, venv):
    tiny = with_kernel(work, venv, "#include <cublas_v2.h>")
    edit(
        tiny.root / "setup.py",
        "libraries':",
        "extra_link_args': ['-Wl,-rpath,' + TORCH + '/lib'], 'libraries':",
    )
    words = ["wheel", tiny.root, "-o", tiny.out, "--no-isolation", ARCHS]
    log = command(venv, *words, env={"CCACHE_DISABLE": "1"}, is_cross=False).stderr
    assert "host compiler  /usr/bin/" in log and "GPU code for 9.0a 10.0a" in log
    wheel = only(tiny.out, "*-linux_aarch64.whl")
    assert command(venv, "check", wheel).stdout.startswith("ok  ")
    assert "it is for aarch64, and this is x86_64" in cli("check", wheel, status=1).stdout
    on_arm(venv.python, "-m", "pip", "install", wheel)
    assert {entry.partition("/")[0] for entry in runpath_of(tiny.binary)} == {"$ORIGIN"}
    assert on_arm(venv.python, "-c", IMPORT).stdout == "1313\n"


def test_a_torch_with_cudas_libraries_in_its_own_folder_and_no_headers(work, venv):
    """The layout of torch up to 2.8, made from 2.14's files: PyPI's 2.8 for Arm has no CUDA."""
    for library in venv.site.glob("nvidia/*/lib/*.so*"):
        library.rename(venv.site / "torch/lib" / library.name)
    for folder in [*venv.site.glob("nvidia*"), *venv.site.glob("cuda_toolkit*")]:
        shutil.rmtree(folder)
    text = (metadata := only(venv.site, "torch-*.dist-info/METADATA")).read_text()
    metadata.unlink()  # a hard link
    metadata.write_text(re.sub(r"Requires-Dist: (nvidia|cuda-toolkit).*\n", "", text))
    tiny = with_kernel(work, venv, "#include <ATen/cuda/CUDAContextLight.h>")
    command(venv, "install", tiny.root, ARCHS)
    assert on_arm(venv.python, "-c", IMPORT).stdout == "1313\n"
    assert command(venv, "check", tiny.binary).stdout.startswith("ok  ")


def test_cuda_12_is_fetched_for_sbsa_though_tegras_build_is_later(work):
    """conda-forge's channel is a stand-in, with its packages' names and variants."""
    index = {}
    for number, variant in enumerate(("sbsa", "tegra")):
        needs = {"arm-variant": [], "cuda-version": []}
        for name in ("nvcc-impl", "driver-dev", "profiler-api", "nvml-dev"):
            needs[f"cuda-{name}"] = [f"arm-variant * {variant}"]
        for name, depends in needs.items():
            entry = {"name": name, "version": "12.9", "build": variant, "depends": depends}
            entry |= {"build_number": number, "subdir": "linux-aarch64"}
            files = {"info/index.json": json.dumps(entry), "info/files": name, name: variant}
            index[file := f"{name}-12.9-{variant}.tar.bz2"] = entry
            folder = write(work / file, files)
            (path := work / "conda-forge/linux-aarch64" / file).parent.mkdir(
                parents=True, exist_ok=True
            )
            with tarfile.open(path, "w:bz2") as archive:
                for member in files:
                    archive.add(folder / member, member)
    lists = {"linux-aarch64": index, "noarch": {}}
    write(
        work / "conda-forge",
        {f"{k}/repodata.json": json.dumps({"packages": v}) for k, v in lists.items()},
    )
    venv = copy_of(CPU_TORCH, work / "venv")
    text = (version := venv.site / "torch/version.py").read_text()
    version.unlink()
    version.write_text(f"{text}\ncuda = '12.9'\n")
    env = {"CONDA_CHANNEL_ALIAS": work.as_uri(), "TORCH_EXT_BUILD_CACHE_DIR": work / "cache"}
    command(venv, "toolkit", "--fetch", env=env, status=2)  # these packages have no nvcc
    assert only(work, "cache/*/toolkits/12.9/cuda-nvcc-impl").read_text() == "sbsa"


@pytest.fixture
def tiny(work):
    return Tiny(work / "tiny", copy_of(CPU_TORCH, work / "venv"), {})


def build(tiny, **how):
    words = ["wheel", tiny.root, "-o", tiny.out, "--no-isolation"]
    return command(tiny.target, *words, **how).stderr


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-mavx2", "-mavx2 is for x86 only"),
        ("-march=x86-64-v3", "-march=x86-64-v3 is not for Arm"),
        ("-includeimmintrin.h", "That code is for x86 only"),
    ],
)
def test_what_is_for_x86_only_is_named(tiny, flag, cause):
    tiny.write(f"options['ext_modules'] = [extension(extra_compile_args=['{flag}'])]")
    assert cause in build(tiny, is_cross=False, status=2).rpartition("build: error: ")[2]


def test_a_flag_for_x86_is_named_under_cmake_too(tiny):
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "torch_ext_build"\n'
    pyproject += '[project]\nname = "tiny"\nversion = "1"\n'
    tiny.write(None, {"pyproject.toml": pyproject, "CMakeLists.txt": CMAKE})
    assert "-mavx2 is for x86 only" in build(tiny, env={"CXXFLAGS": "-mavx2"}, status=2)


def test_a_module_for_x86_is_refused(tiny):
    tiny.write("options.update(ext_modules=[], package_data={'': ['*.so']})")
    compile_library(tiny.root / "tiny/fast.so", 'extern "C" void PyInit_fast() {}')
    assert "it is for x86_64, and this is aarch64" in build(tiny, status=2)


def test_a_module_for_small_pages_is_named_where_they_are_small_too(tiny):
    tiny.write("options['ext_modules'] = [extension(extra_link_args=['-zmax-page-size=4096'])]")
    assert "linked for pages of 4 KiB, and Grace has 64 KiB" in build(tiny)


def test_a_torch_from_pypi_without_cuda_is_not_taken_for_one_with(tiny):
    message = command(tiny.target, "wheel", tiny.write().root, f"--torch={CPU_TORCH}", status=2)
    assert "for aarch64 has no CUDA" in message.stderr


def test_x86_and_arm_share_a_cache_folder_and_no_entry(tiny, work):
    caches = {"TORCH_EXT_BUILD_CACHE_DIR": work / "cache", "CCACHE_DIR": work / "ccache"}
    plain = "#include <Python.h>\nPyMODINIT_FUNC PyInit__C() { static PyModuleDef d = "
    plain += '{PyModuleDef_HEAD_INIT, "_C"}; return PyModule_Create(&d); }'
    tiny.write(files={"m.cpp": plain})
    cli("wheel", tiny.root, "-o", tiny.out, "--no-isolation", env=caches)
    assert "0 of 1 file from ccache" in build(tiny, env=caches)
    assert "1 of 1 file from ccache" in build(tiny, env=caches)
    assert sorted(path.name.split("-")[2] for path in work.glob("cache/*")) == ["aarch64", "x86_64"]
