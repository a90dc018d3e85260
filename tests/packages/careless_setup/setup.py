"""An unmodified project with the mistakes that real ones make."""

import os

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

wrong_abi = int(not torch._C._GLIBCXX_USE_CXX11_ABI)
extensions = [
    CppExtension(
        "careless._C",
        ["module.cpp"],
        extra_compile_args=["-std=c++14", f"-D_GLIBCXX_USE_CXX11_ABI={wrong_abi}", "-g0"],
        runtime_library_dirs=[os.path.join(os.path.dirname(torch.__file__), "lib")],
    )
]
try:
    extensions.append(CUDAExtension("careless._cuda", ["kernel.cu"]))
except OSError:
    if os.environ.get("CARELESS_NEEDS_CUDA"):
        raise

setup(
    name="careless",
    version="1.0",
    packages=["careless"],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension},
)
