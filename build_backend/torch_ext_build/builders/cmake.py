"""Writes the folder that find_package(TorchExt) finds: our CMake files and this build's plan."""

from __future__ import annotations

import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from .._util.errors import BuildError, pip_install
from ..discover.tools import pybind11_include_dir, python_include_dirs
from ..model.plan import Plan
from ..planning.report import build_folder_name, write_guard

_Value = str | Path | int | None


def write_cmake_package(folder: Path, plan: Plan, project: str) -> None:
    shutil.copytree(Path(__file__).parent / "TorchExt", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)  # the original may be read-only
    write_guard(folder / "with-cuda", plan, project, has_cuda_code=True)
    write_guard(folder / "without-cuda", plan, project, has_cuda_code=False)
    lines = [_set(name, value) for name, value in _variables(plan).items()]
    text = "".join(lines)
    (folder / "TorchExtPlan.cmake").write_text(text, encoding="utf-8", errors="surrogateescape")


def _variables(plan: Plan) -> dict[str, _Value | Sequence[_Value]]:
    torch, cuda = plan.torch, plan.cuda
    variables: dict[str, _Value | Sequence[_Value]] = {
        "TorchExt_WITH_CUDA": "TRUE" if cuda else "FALSE",
        "TorchExt_TORCH_VERSION": torch.version.partition("+")[0],
        "TorchExt_SYS_PATH": plan.target.interpreter.sys_path,
        "_TorchExt_WHY_NO_CUDA": (plan.why_no_cuda or "").replace(";", ","),
        "_TorchExt_BUILD_KEY": build_folder_name(plan),
        "_TorchExt_ABI_DEFINITION": plan.abi_definition,
        "_TorchExt_CXX_STANDARD": torch.cxx_standard,
        "_TorchExt_TORCH_ROOT": torch.root,
        "_TorchExt_TORCH_INCLUDE_DIRS": torch.include_dirs,
        "_TorchExt_PYBIND11_DEFINITIONS": plan.pybind11_definitions,
        "_TorchExt_PYTHON_INCLUDE_DIRS": python_include_dirs(),
        "_TorchExt_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
        "_TorchExt_PYBIND11_INCLUDE_DIR": pybind11_include_dir(),
        "_TorchExt_INSTALL_PYBIND11": pip_install("pybind11"),
        "_TorchExt_COMPILER_CACHE": plan.compiler_cache,
    }
    if cuda:
        toolkit = cuda.toolkit
        shared_runtime = toolkit.library("libcudart.so") if cuda.shares_runtime else None
        variables |= {
            "_TorchExt_CUDA_ROOT": toolkit.root,
            "_TorchExt_NVCC": toolkit.nvcc,
            "_TorchExt_CUDA_HOST_COMPILER": toolkit.host_compiler,
            "_TorchExt_CUDA_ARCHITECTURES": [n for arch in cuda.archs for n in arch.cmake_names],
            "_TorchExt_CUDA_INCLUDE_DIRS": cuda.include_dirs,
            "_TorchExt_CUDART_SHARED": shared_runtime,
        }
    return variables


def _set(name: str, value: _Value | Sequence[_Value]) -> str:
    values = value if isinstance(value, list | tuple) else [value]
    texts = ["" if item is None else str(item) for item in values] or [""]
    return f"set({name} {' '.join(map(bracket_argument, texts))})\n"


def bracket_argument(text: str) -> str:
    """Quote for CMake, so that nothing in `text` is expanded."""
    if ";" in text:
        raise BuildError(f"CMake cannot use {text!r}, as it holds a semicolon. Rename that folder.")
    equals = "="
    while f"]{equals}" in text:
        equals += "="
    return f"[{equals}[{text}]{equals}]"
