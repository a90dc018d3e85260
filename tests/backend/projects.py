"""Small projects that know nothing of the backend, and `torch-ext-build wheel` for them."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backend.support import Result, Venv, cli, only, unpack

# It passes a std::string to torch, so it loads only in the right ABI.
MODULE = """
#include <Python.h>
#if __has_include(<c10/util/Exception.h>)
#include <c10/util/Exception.h>
#else
#include <ATen/ATen.h>
#endif
@DECLARATIONS@
PyMODINIT_FUNC PyInit_@NAME@() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "@NAME@", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (!module) c10::detail::torchCheckFail("", "", 0, std::string("no module"));
  PyModule_AddIntConstant(module, "standard", __cplusplus / 100 % 100);
  @STATEMENTS@
  return module;
}
"""
KERNEL = "__global__ void twice(float* x) { *x *= 2; }\nvoid go(float* x) { twice<<<1, 1>>>(x); }\n"
CMAKE = """
cmake_minimum_required(VERSION 3.25)
project(tiny LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 14)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0], end='')"
  OUTPUT_VARIABLE torch COMMAND_ERROR_IS_FATAL ANY)
Python_add_library(_C MODULE WITH_SOABI m.cpp)
target_include_directories(_C SYSTEM PRIVATE ${torch}/include)
target_link_libraries(_C PRIVATE ${torch}/lib/libc10.so)
set_target_properties(_C PROPERTIES INSTALL_RPATH ${torch}/lib)
install(TARGETS _C DESTINATION tiny)
"""
_SETUP = """
import os, subprocess, sys, sysconfig
import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TORCH = torch.__path__[0]
def extension(name="tiny._C", sources=("m.cpp",), libraries=(), **more):
    folders = dict(include_dirs=[TORCH + "/include"], library_dirs=[TORCH + "/lib"])
    return Extension(name, list(sources), libraries=["c10", *libraries], **{**folders, **more})
options = dict(name="tiny", version="1.0", packages=["tiny"], ext_modules=[extension()])
@BODY@
setup(**options)
"""


def module(name: str = "_C", declarations: str = "", statements: str = "") -> str:
    text = MODULE.replace("@NAME@", name).replace("@DECLARATIONS@", declarations)
    return text.replace("@STATEMENTS@", statements)


@dataclass
class Tiny:
    """A project named tiny, whose setup.py builds tiny._C unless it is told otherwise."""

    root: Path
    target: Venv
    env: Mapping[str, str | Path]

    def write(self, setup: str | None = "", files: Mapping[str, str] | None = None) -> Tiny:
        texts = {"tiny/__init__.py": "", "m.cpp": module(), **(files or {})}
        if setup is not None:
            texts["setup.py"] = _SETUP.replace("@BODY@", textwrap.dedent(setup))
        for name, text in texts.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return self

    @property
    def out(self) -> Path:
        return self.root.with_name("out")

    def arguments(self, *options: str, isolated: bool = False) -> list[str | Path]:
        isolation = [] if isolated else ["--no-isolation"]
        return ["wheel", self.root, "-o", self.out, self.target.setting, *isolation, *options]

    def build(self, *options: str, isolated: bool = False, env: Any = None, **how: Any) -> Result:
        variables = {"CFLAGS": "-O0", "CXXFLAGS": "-O0", **self.env, **(env or {})}
        return cli(*self.arguments(*options, isolated=isolated), env=variables, **how)

    def install(self, *options: str, **how: Any) -> Result:
        result = self.build(*options, **how)
        unpack(only(self.out, "*.whl"), self.target.site)
        return result

    def failure(self, *options: str, **how: Any) -> str:
        """Return the one message of a build that must fail, and leave nothing behind."""
        log = self.build(*options, status=2, **how).stderr
        assert "Traceback" not in log
        assert not list(self.out.glob("*"))
        (message,) = log.split("torch-ext-build: error: ")[1:]
        return message

    def value(self, expression: str) -> str:
        return self.target.execute(f"import tiny._C; print({expression})").stdout.strip()

    @property
    def binary(self) -> Path:
        return only(self.target.site, "tiny/_C*.so")


def cuda_extension(*sources: str, before: str = "", **arguments: object) -> str:
    """Return the part of a setup.py that makes tiny._C a CUDAExtension, under a real torch."""
    return (
        "from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension\n"
        f"{before}\noptions['cmdclass'] = dict(build_ext=BuildExtension)\n"
        f"options['ext_modules'] = [CUDAExtension('tiny._C', ['m.cpp', *{sources}], **{arguments})]"
    )


# A CMake project as torch's tutorial has it, which also uses NVIDIA's other libraries.
FIND_TORCH = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core", "torch"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "tiny"
        version = "1.0"
        """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(tiny LANGUAGES CXX CUDA)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        find_package(Torch REQUIRED)
        find_package(CUDAToolkit REQUIRED)
        Python_add_library(_C MODULE WITH_SOABI m.cpp k.cu)
        target_link_libraries(_C PRIVATE torch CUDA::cublas CUDA::cuda_driver cudnn nccl)
        set_target_properties(_C PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
        install(TARGETS _C DESTINATION tiny)
        """,
    "k.cu": KERNEL,
    "m.cpp": module(
        declarations="".join(f"#include <{n}.h>\n" for n in ("cublas_v2", "cuda", "cudnn", "nccl")),
        statements="""int nccl = 0, cublas = 0;
        ncclGetVersion(&nccl);
        cublasGetProperty(MAJOR_VERSION, &cublas);
        if (!nccl || !cudnnGetVersion() || cublas != CUDA_VERSION / 1000) cuInit(0), abort();""",
    ),
}
