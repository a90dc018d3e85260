"""Writes the inputs of commands.py: projects of small files, and checkpoints of many tensors."""

from __future__ import annotations

import json
import shutil
import struct
from pathlib import Path

_SETUP = """from glob import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
module = CppExtension("@NAME@._C", sorted(glob("*.cpp")))
setup(name="@NAME@", version="1", install_requires=["torch"], packages=["@NAME@"],
      ext_modules=[module], cmdclass={"build_ext": BuildExtension})
"""
_CMAKE = """cmake_minimum_required(VERSION 3.25)
project(ops LANGUAGES CXX)
file(GLOB sources *.cpp)
"""
_OUR_CMAKE = "find_package(TorchExt REQUIRED)\ntorch_add_extension(_C ${sources})\n"
_PLAIN_CMAKE = """find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0], end='')"
  OUTPUT_VARIABLE torch)
find_package(Torch REQUIRED HINTS ${torch})
get_target_property(CMAKE_CXX_STANDARD torch CXX_STANDARD)
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_link_libraries(_C PRIVATE torch)
install(TARGETS _C DESTINATION ops)
"""
_SOURCE = """#include <c10/util/Exception.h>
int check_@NAME@(int value) { TORCH_CHECK(value > 0, "not positive: ", value); return value; }
"""
_MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""


def project(
    root: Path,
    files: int,
    backend: str = "setuptools.build_meta",
    name: str = "ops",
    requires: str = "",
) -> Path:
    """Write a project afresh. Its files compile quickly, so each tool's own cost shows."""
    shutil.rmtree(root, ignore_errors=True)
    (root / name).mkdir(parents=True)
    texts = {f"{n}.cpp": _SOURCE.replace("@NAME@", f"{name}_{n}") for n in range(files)}
    texts["0.cpp"] += _MODULE
    texts[f"{name}/__init__.py"] = ""
    needs = json.dumps(requires.split())
    texts["pyproject.toml"] = f'[build-system]\nrequires = {needs}\nbuild-backend = "{backend}"\n'
    if "setuptools" in backend:
        texts["setup.py"] = _SETUP.replace("@NAME@", name)
    else:
        texts["pyproject.toml"] += '[project]\nname = "ops"\nversion = "1"\n'
        texts["CMakeLists.txt"] = _CMAKE + (_OUR_CMAKE if "torch" in backend else _PLAIN_CMAKE)
    for file, text in texts.items():
        (root / file).write_text(text)
    return root


def sdists(folder: Path, count: int) -> list[str]:
    """Write so many sdists into a folder, and return their requirements."""
    names = [f"ops{number}" for number in range(count)]
    for name in names:
        root = project(folder.with_name("sources") / f"{name}-1", 1, name=name)
        shutil.make_archive(str(folder / root.name), "gztar", root.parent, root.name)
    return [f"{name}==1" for name in names]


def checkpoint(path: Path, tensors: int) -> Path:
    header = {
        f"model.layers.{n}.weight": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]}
        for n in range(tensors)
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(tensors))
    return path
