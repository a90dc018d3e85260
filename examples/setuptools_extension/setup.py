from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    packages=["clipped"],
    ext_modules=[CppExtension("clipped._C", ["clip.cpp"], extra_compile_args=["-g0"])],
    cmdclass={"build_ext": BuildExtension},
)
