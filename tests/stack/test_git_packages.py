"""Small repositories that build like the packages that come only from git.

They bear those packages' names, and are built with real torches and toolkits.
"""

import pytest

from backend.projects import KERNEL, module
from backend.stacks import GIT, commit, git, write
from backend.support import only, runpath_of
from matrix.binaries import gpu_code_in
from stack.targets import SECONDS, command, copy_of

pytestmark = pytest.mark.timeout(SECONDS)
START = """
import importlib.metadata, os, re, subprocess, sys, sysconfig, torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
"""
# It builds nothing unless it is told to, and demands torch's own CUDA minor.
APEX = """
modules = []
if "--cuda_ext" in sys.argv:
    nvcc = subprocess.check_output([CUDA_HOME + "/bin/nvcc", "-V"], text=True)
    assert f"release {torch.version.cuda}," in nvcc
    modules = [CUDAExtension("amp_C", ["m.cpp", "k.cu"])]
sys.argv = [word for word in sys.argv if word not in ("--cpp_ext", "--cuda_ext")]
setup(name="apex", version="0.1", py_modules=[], ext_modules=modules,
    cmdclass={"build_ext": BuildExtension})
"""
# It has a default list and a job limit of its own, and links NCCL's wheel by an rpath.
DEEP_EP = """
os.environ["TORCH_CUDA_ARCH_LIST"] = os.getenv("TORCH_CUDA_ARCH_LIST", "9.0")
assert "MAX_JOBS" not in os.environ
os.environ["MAX_JOBS"] = "1"
(nccl,) = {d.locate_file("nvidia/nccl") for d in importlib.metadata.distributions()
    if d.name.startswith("nvidia-nccl")}
link = [f"-L{nccl}/lib", "-l:libnccl.so.2", f"-Wl,-rpath,{nccl}/lib"]
extension = CUDAExtension("deep_ep_cpp", ["m.cpp", "k.cu"], include_dirs=[f"{nccl}/include"],
    extra_link_args=link)
revision = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
setup(name="deep_ep", version=f"1.0+g{revision}", py_modules=[], ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension})
"""
# It starts CMake, which starts another Python, and needs a submodule.
TRANSFORMER_ENGINE = """
assert os.environ["NVTE_FRAMEWORK"] == "pytorch"
class WithCMake(build_ext):
    def run(self):
        options = {
            "CMAKE_CUDA_ARCHITECTURES": os.getenv("NVTE_CUDA_ARCHS", "75;80;89;90"),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": os.path.abspath(self.build_lib),
            "Python_EXECUTABLE": sys.executable,
            "SITE": sysconfig.get_path("purelib"),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-B", "b", *definitions], check=True)
        subprocess.run(["cmake", "--build", "b"], check=True)
setup(name="transformer_engine", version="2.0", py_modules=[], cmdclass={"build_ext": WithCMake},
    ext_modules=[Extension("te", [])])
"""
CMAKE = """
cmake_minimum_required(VERSION 3.25)
project(te LANGUAGES CXX CUDA)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0], end='')"
  OUTPUT_VARIABLE torch COMMAND_ERROR_IS_FATAL ANY)
Python_add_library(te MODULE WITH_SOABI m.cpp 3rdparty/k.cu)
target_include_directories(te PRIVATE ${torch}/include ${SITE}/nvidia/cudnn/include)
target_link_libraries(te PRIVATE ${torch}/lib/libc10.so ${SITE}/nvidia/cudnn/lib/libcudnn.so.9)
"""


def test_apex_deep_ep_and_transformer_engine_as_megatron_pins_them(torch, tmp_path):
    uses_nccl = module("deep_ep_cpp", "#include <nccl.h>", "int n; ncclGetVersion(&n);")
    uses_cudnn = module("te", "#include <cudnn.h>", "cudnnGetVersion();")
    projects = {
        "apex": {"setup.py": START + APEX, "m.cpp": module("amp_C"), "k.cu": KERNEL},
        "deep_ep": {"setup.py": START + DEEP_EP, "m.cpp": uses_nccl, "k.cu": KERNEL},
        "transformer-engine": {
            "setup.py": START + TRANSFORMER_ENGINE,
            "m.cpp": uses_cudnn,
            "CMakeLists.txt": CMAKE,
        },
    }
    commit(write(tmp_path / "kernels", {"k.cu": KERNEL}))
    lines = [
        "[tool.uv]",
        f"no-build-isolation-package = {[*projects, 'transformer-engine-torch']}",
        "[tool.uv.sources]",
    ]
    for name, files in projects.items():
        commit(folder := write(tmp_path / "repositories" / name, files))
        git(folder, "submodule", "add", tmp_path / "kernels", "3rdparty")
        lines.append(f'{name} = {{ git = "{folder.as_uri()}", rev = "{commit(folder)}" }}')
    write(tmp_path, {"pyproject.toml": "\n".join(lines)})

    venv = copy_of(torch, tmp_path / "venv")
    command("install", venv, env=GIT, cwd=tmp_path)
    venv.execute("import torch, amp_C, deep_ep_cpp, te")
    for name in ("amp_C", "deep_ep_cpp", "te"):
        binary = only(venv.site, f"{name}.*.so")
        assert gpu_code_in(binary) - {"compute_80"} == {"sm_80"}
        assert all(entry.startswith("$ORIGIN") for entry in runpath_of(binary))
    assert only(venv.site, "deep_ep-1.0+g*.dist-info")
