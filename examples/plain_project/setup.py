"""An extension as most are written: it imports torch, so plain `pip install` fails on it."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="running-mean",
    version="1.0.0",
    ext_modules=[CppExtension("running_mean", ["running_mean.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
