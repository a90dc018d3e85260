"""A wheel has the GPU code that the user expects, or the build fails."""

import shutil

import pytest

from backend.projects import KERNEL, cuda_extension, module
from backend.stacks import write
from backend.standins import write_driver
from backend.support import cli
from matrix.binaries import gpu_code_in

ONLY_IF = """
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
if {}:
    options["cmdclass"] = dict(build_ext=BuildExtension)
    options["ext_modules"] = [CUDAExtension("tiny._C", ["m.cpp", "k.cu"])]
"""


def test_a_login_node_compiles_the_kernels(tiny):
    tiny.write(ONLY_IF.format("torch.cuda.is_available()"), {"k.cu": KERNEL})
    tiny.install(env={"TORCH_CUDA_ARCH_LIST": "8.0"})
    assert gpu_code_in(tiny.binary) == {"sm_80"}


def test_kernels_that_all_go_unused_are_an_error_unless_they_are_optional(tiny):
    message = tiny.write(ONLY_IF.format("os.getenv('WITH_OPS')"), {"k.cu": KERNEL}).failure()
    assert "such as k.cu" in message and "-C torch.cuda=optional" in message
    tiny.install("-Ctorch.cuda=optional")
    assert not tiny.target.stamp("tiny")["cuda"]["enabled"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-gencode=arch=compute_130a,code=sm_130a", "it is written for GPU 13.0a"),
        ("-gencode=arch=compute_90a,code=sm_90a", "and none for 8.0"),
    ],
)
def test_a_file_for_one_gpu_gives_no_wheel_for_another(tiny, flag, cause):
    tiny.write(cuda_extension("k.cu", extra_compile_args={"nvcc": [flag]}), {"k.cu": KERNEL})
    assert cause in tiny.failure(env={"TORCH_CUDA_ARCH_LIST": "8.0"})


def test_the_native_architecture_is_never_another_machines(tiny, tmp_path):
    setup = cuda_extension("k.cu", extra_compile_args={"nvcc": ["-arch=native"]})
    tiny.write(setup, {"k.cu": KERNEL})
    for gpu in (80, 90):
        driver = write_driver(tmp_path / str(gpu), gpu)
        (driver / "libcuda.so").symlink_to("libcuda.so.1")
        env = {"LD_LIBRARY_PATH": driver, "CUDA_VISIBLE_DEVICES": "0", "CCACHE_DIR": tmp_path / "c"}
        tiny.install(env=env)
        assert f"sm_{gpu}" in gpu_code_in(tiny.binary)


def test_cudnns_headers_are_those_of_the_copy_that_torch_loads(tiny, tmp_path):
    version = "#define CUDNN_MAJOR 8\n#define CUDNN_MINOR 9\n#define CUDNN_PATCHLEVEL 7\n"
    header = '#include "cudnn_version.h"\nextern "C" unsigned long cudnnGetVersion();\n'
    old = write(tmp_path / "old", {"cudnn_version.h": version, "cudnn.h": header})
    source = module("_C", "#include <cudnn.h>", "if (!cudnnGetVersion()) abort();")
    tiny.write(cuda_extension(libraries=["cudnn"], include_dirs=[str(old)]), {"m.cpp": source})
    assert "of version 8.9.7, but torch loads" in tiny.failure()


def test_a_vendored_librarys_kernels_are_not_the_projects(tiny):
    files = {
        "third_party/fmt/k.cu": KERNEL,
        "third_party/fmt/CMakeLists.txt": "add_library(k k.cu)",
    }
    tiny.write("", files).install()
    assert not tiny.target.stamp("tiny")["cuda"]["enabled"]


def test_a_module_may_ship_its_kernels_and_compile_them_while_it_runs(tiny):
    setup = cuda_extension(before="options['package_data'] = {'tiny': ['*.cuh']}")
    source = module("_C", "#include <cuda_runtime.h>", "cudaGetErrorName(cudaSuccess);")
    tiny.write(setup, {"m.cpp": source, "tiny/k.cuh": KERNEL, "for_an_editor.cu": ""}).install()
    assert tiny.target.stamp("tiny")["cuda"]["enabled"]


def test_install_follows_a_change_of_the_archs_setting(tiny):
    plain = module().replace("if (!module)", "//")  # it uses nothing of torch's
    tiny.write(cuda_extension("k.cu"), {"k.cu": KERNEL, "m.cpp": plain})
    sdist = shutil.make_archive(tiny.root, "gztar", tiny.root.parent, tiny.root.name)
    for archs, code in (("8.0", "sm_80"), ("9.0", "sm_90"), ("9.0a", "sm_90a")):
        options = [tiny.target.setting, "--no-isolation", f"-Ctorch.archs={archs}"]
        cli("install", sdist, *options, env=tiny.env)
        assert gpu_code_in(tiny.binary) == {code}
