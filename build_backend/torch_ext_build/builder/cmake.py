"""Writes the TorchExt package that a CMake project finds with find_package."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from .._util.errors import BuildError, pip_install
from ..payload import GUARD_NAME, guard_source
from ..probe.tools import pybind11_include_dir, python_include_dirs
from ..spec import ConfigSettings
from ..spec.flags import cuda_include_dirs, definition_words
from ..spec.plan import Plan
from ..spec.pyproject import Project

_Value = str | Path | int | None


def write_cmake_package(folder: Path, plan: Plan, build_key: str) -> None:
    shutil.copytree(Path(__file__).parent / "TorchExt", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)  # the original may be read-only
    (folder / GUARD_NAME).write_bytes(guard_source())
    variables = {**_variables(plan), "_TorchExt_BUILD_KEY": build_key}
    text = "".join(_set(name, value) for name, value in variables.items())
    (folder / "TorchExtPlan.cmake").write_text(text, encoding="utf-8", errors="surrogateescape")


def kept_build_folder(project: Project, config: ConfigSettings) -> str | None:
    """Return scikit-build-core's build-dir, if one is set."""
    folder = (
        os.environ.get("SKBUILD_BUILD_DIR")
        or config.get("build-dir")
        or config.get("skbuild.build-dir")
        or project.table("tool", "scikit-build").get("build-dir")
    )
    return folder if isinstance(folder, str) and folder else None


def _variables(plan: Plan) -> dict[str, _Value | Sequence[_Value]]:
    """Return the CMake variables for TorchExtPlan.cmake. Those with a leading _ are private."""
    torch, cuda = plan.torch, plan.cuda
    abi, *pybind11_macros = definition_words(torch)
    variables: dict[str, _Value | Sequence[_Value]] = {
        "TorchExt_WITH_CUDA": "TRUE" if cuda else "FALSE",
        "TorchExt_TORCH_VERSION": torch.version.partition("+")[0],
        "TorchExt_SYS_PATH": plan.target.interpreter.sys_path,
        "_TorchExt_WHY_NO_CUDA": (plan.why_no_cuda or "").replace(";", ","),
        "_TorchExt_ABI_DEFINITION": abi,
        "_TorchExt_CXX_STANDARD": torch.cxx_standard,
        "_TorchExt_TORCH_ROOT": torch.root,
        "_TorchExt_TORCH_INCLUDE_DIRS": [path for path in torch.include_dirs if path.is_dir()],
        "_TorchExt_PYBIND11_DEFINITIONS": pybind11_macros,
        "_TorchExt_PYTHON_INCLUDE_DIRS": python_include_dirs(),
        "_TorchExt_MODULE_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
        "_TorchExt_PYBIND11_INCLUDE_DIR": pybind11_include_dir(),
        "_TorchExt_INSTALL_PYBIND11": pip_install("pybind11"),
    }
    if cuda:
        runtime = cuda.view / "lib64/libcudart.so"
        variables |= {
            "_TorchExt_CUDA_ROOT": cuda.view,
            "_TorchExt_CUDA_ARCHITECTURES": [n for arch in cuda.archs for n in arch.cmake_names],
            "_TorchExt_CUDA_INCLUDE_DIRS": cuda_include_dirs(cuda),
            "_TorchExt_CUDART_SHARED": runtime
            if cuda.shares_runtime and runtime.exists()
            else None,
        }
    return variables


def _set(name: str, value: _Value | Sequence[_Value]) -> str:
    values = value if isinstance(value, list | tuple) else [value]
    texts = ["" if item is None else str(item) for item in values] or [""]
    return f"set({name} {' '.join(map(bracket_argument, texts))})\n"


def refuse_semicolon(text: str) -> None:
    if ";" in text:
        raise BuildError(f"CMake cannot use {text!r}, as it holds a semicolon. Rename that folder.")


def bracket_argument(text: str) -> str:
    """Quote for CMake, so that nothing in `text` is expanded."""
    refuse_semicolon(text)
    equals = "="
    while f"]{equals}" in text:
        equals += "="
    return f"[{equals}[{text}]{equals}]"
