"""Stand-ins for torch, nvcc and the driver. They test our decisions, not the real things."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from backend.support import run

CUDA_12 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"

_DECLARATION = """
#include <string>
namespace c10::detail {
void torchCheckFail(const char*, const char*, unsigned, const std::string&);
}
"""
_DEFINITION = """
void c10::detail::torchCheckFail(const char*, const char*, unsigned, const std::string&) {}
namespace c10 { int only_in_the_stand_in() { return 1; } }
extern "C" int aoti_torch_dtype_float32() { return 1; }
"""
PYBIND11_ID = "__pybind11_internals_v4_gcc_libstdcpp_cxxabi1011__"


def compile_library(path: Path, code: str, *flags: str | Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    source = path.with_name("source.cpp")
    source.write_text(code, encoding="utf-8")
    soname = f"-Wl,-soname,{path.name}"
    run("c++", "-shared", "-fPIC", "-Wl,--no-as-needed", soname, source, *flags, "-o", path)
    source.unlink()
    return path


@dataclass(frozen=True)
class StandInTorches:
    """Writes torch packages that have real, tiny libraries in either ABI."""

    libraries: Path

    @classmethod
    def compile(cls, folder: Path) -> StandInTorches:
        for abi in "01":
            flag = f"-D_GLIBCXX_USE_CXX11_ABI={abi}"
            compile_library(folder / abi / "libc10.so", _DECLARATION + _DEFINITION, flag)
            compile_library(folder / abi / "libtorch_python.so", f'auto id = "{PYBIND11_ID}";')
        return cls(folder)

    def install(
        self,
        site: Path,
        version: str = "2.8.0",
        *,
        abi: int = 1,
        cuda: str | None = None,
        hip: str | None = None,
        commit: str = "abc123",
        standard: int = 17,
    ) -> Path:
        root = site / "torch"
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(self.libraries / str(abi), root / "lib")
        archs = (70, 75, 80, 90) if cuda else ()
        gencodes = ";".join(f"-gencode;arch=compute_{a},code=sm_{a}" for a in archs)
        files = {
            "__init__.py": "import ctypes\nfrom . import _C, cuda, version\n"
            "__version__ = version.__version__\nctypes.CDLL(__path__[0] + '/lib/libc10.so')\n",
            "version.py": f"__version__ = {version!r}\ncuda: object = {cuda!r}\n"
            f"git_version = {commit!r}\nhip = {hip!r}\n",
            "_C.py": f"_GLIBCXX_USE_CXX11_ABI = {bool(abi)}\n"
            "_PYBIND11_COMPILER_TYPE, _PYBIND11_STDLIB = '_gcc', '_libstdcpp'\n"
            "_PYBIND11_BUILD_ABI = '_cxxabi1011'\n"
            f"_cuda_getArchFlags = lambda: {' '.join(f'sm_{a}' for a in archs)!r}\n",
            "cuda.py": "gpus, queued = [], []\n_lazy_call = queued.append\n"
            "device_count = lambda: len(gpus)\nget_device_name = lambda device: 'Some GPU'\n"
            "get_device_capability = lambda device: gpus[device or 0]\n",
            "include/ATen/ATen.h": f'{_DECLARATION}#define STAND_IN_VERSION "{version}"\n',
            "include/ATen/cuda/CUDAConfig.h": f'#define NVCC_FLAGS_EXTRA "{gencodes}"\n',
            "include/pybind11/pybind11.h": '#define STAND_IN_PYBIND11 "torch" PYBIND11_BUILD_ABI\n',
            "include/torch/csrc/api/include/all.h": "",
            "share/cmake/Torch/TorchConfig.cmake": f"  CXX_STANDARD {standard}\n",
        }
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        for old in site.glob("torch-*.dist-info"):
            shutil.rmtree(old)
        record = site / f"torch-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        (record / "RECORD").write_text("".join(f"torch/{name},,\n" for name in files))
        return root


def write_script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
    path.chmod(0o755)
    return path


def write_toolkit(root: Path, version: str = "13.0", *, accepts: str = "*") -> Path:
    """A toolkit whose nvcc answers questions. `accepts` matches the host compilers it takes."""
    archs = CUDA_13 if version.startswith("13") else CUDA_12
    write_script(
        root / "bin" / "nvcc",
        f"""case "$1" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.88";;
  --list-gpu-code) printf 'sm_%s\\n' {archs};;
  --dryrun) echo '#$ TOP={root}/bin/..' >&2;;
  -ccbin) case "$2" in {accepts}) ;; *)
    echo 'host_config.h:1: error: #error -- unsupported GNU version!' >&2; exit 1;; esac;;
esac""",
    )
    (root / "include").mkdir(exist_ok=True)
    return root


def write_driver(folder: Path, *capabilities: int) -> Path:
    """A libcuda.so.1 that reports these GPUs, for LD_LIBRARY_PATH."""
    code = f"""
static const int gpus[] = {{{", ".join(map(str, capabilities))}}};
extern "C" int cuInit(unsigned) {{ return 0; }}
extern "C" int cuGetErrorName(int, const char** name) {{ *name = "error"; return 0; }}
extern "C" int cuDeviceGetCount(int* count) {{ *count = {len(capabilities)}; return 0; }}
extern "C" int cuDeviceGet(int* device, int ordinal) {{ *device = ordinal; return 0; }}
extern "C" int cuDeviceGetAttribute(int* value, int attribute, int device) {{
  *value = attribute == 75 ? gpus[device] / 10 : gpus[device] % 10;
  return attribute != 75 && attribute != 76;
}}"""
    return compile_library(folder / "libcuda.so.1", code).parent
