"""A top-level module with the old ABI and /usr/local/cuda written into its flags."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

mover = CppExtension(
    "mover",
    ["mover.cpp"],
    extra_compile_args=["-D_GLIBCXX_USE_CXX11_ABI=0", "-std=c++17", "-I/usr/local/cuda/include"],
    extra_link_args=["-L/usr/local/cuda/lib64", "-lcudart"],
)
setup(name="mover", version="1.0", ext_modules=[mover], cmdclass={"build_ext": BuildExtension})
