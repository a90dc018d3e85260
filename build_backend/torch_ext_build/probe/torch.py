"""Facts about an interpreter's torch: from importing it, or else from its files."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._util.errors import BuildError
from .._util.files import read_text
from ..elf.reader import ElfError, SharedObject, own_machine
from ..elf.symbols import PYBIND11_ID_PREFIX
from ..spec.archs import archs_in
from ..spec.facts import Interpreter, Torch, release_of
from .interpreter import SCRIPTS, run_script

_IMPORT_SECONDS = 300  # a first import from a network file system can take minutes
_PYBIND11_ID = re.compile(
    r"__pybind11_internals_v\d+(?P<PYBIND11_COMPILER_TYPE>_[a-z]+)"
    r"(?P<PYBIND11_STDLIB>_lib[a-z]+)(?P<PYBIND11_BUILD_ABI>_cxxabi\d+)__"
)


def probe_torch(interpreter: Interpreter, root: Path) -> Torch:
    """Return the facts from importing torch or, if that fails, from its files."""
    try:
        return import_torch(interpreter, root)
    except BuildError as failure:
        try:
            origin = f"read from its files, as importing it failed: {failure}"
            return replace(read_torch(root, origin), is_broken=True)
        except BuildError as error:
            raise BuildError(f"importing torch failed ({failure}), and {error}") from None


def import_torch(interpreter: Interpreter, root: Path) -> Torch:
    """Return the facts from importing torch in a child process."""
    python, environ = interpreter.executable, interpreter.environ
    return _facts(
        root, run_script(python, SCRIPTS / "report_torch.py", environ, _IMPORT_SECONDS), "imported"
    )


def read_torch(root: Path, origin: str = "read from its files") -> Torch:
    """Return the facts from torch's files. This is quick, and runs none of its code."""
    values = _version_file(root)
    try:
        checks = [
            symbol
            for symbol in SharedObject(root / "lib/libc10.so").defined
            if symbol.startswith("_ZN3c106detail14torchCheckFail")
        ]
        bindings = SharedObject(root / "lib/libtorch_python.so")
    except ElfError as error:
        raise _damaged(root, f"its libraries cannot be read ({error})") from None
    if bindings.machine != own_machine():
        raise BuildError(
            f"the torch in {root} is for {bindings.machine}, and this is {own_machine()}. Run this "
            "on such a machine, or make a venv for this one."
        )
    if not checks or "__version__" not in values:
        raise _damaged(root, "its files do not give its version and ABI")
    pybind11 = _PYBIND11_ID.fullmatch(bindings.text_starting(PYBIND11_ID_PREFIX) or "")
    report = {
        "version": values["__version__"],
        **{name: values.get(name) for name in ("git_version", "cuda", "hip")},
        # Old-ABI libraries hold __cxx11 symbols too, so only this overload tells.
        "cxx11_abi": any("__cxx11" in symbol for symbol in checks),
        "archs": read_text(_header_dir(root) / "ATen/cuda/CUDAConfig.h"),
        "pybind11": pybind11.groupdict() if pybind11 else {},
    }
    return _facts(root, report, origin)


def installed_version(root: Path) -> str | None:
    return _version_file(root).get("__version__")


def _version_file(root: Path) -> dict[str, str]:
    assignment = r"""^(\w+)(?:\s*:[^=\n]+)?\s*=\s*['"]([^'"\n]*)['"]"""
    return dict(re.findall(assignment, read_text(root / "version.py"), re.MULTILINE))


def _facts(root: Path, report: dict[str, Any], origin: str) -> Torch:
    config = read_text(root / "share/cmake/Torch/TorchConfig.cmake")
    standard = re.search(r"CXX_STANDARD\s+(\d+)", config)
    return Torch(
        root=root,
        version=report["version"],
        git_version=report["git_version"],
        cxx11_abi=report["cxx11_abi"],
        cxx_standard=int(standard[1]) if standard else _usual_standard(report["version"]),
        cuda=report["cuda"],
        hip=report["hip"],
        archs=archs_in(report["archs"]) if report["cuda"] else (),
        pybind11_macros=_needed_macros(report["pybind11"]),
        shared_pybind11=None if (root / "include/pybind11").is_dir() else _header_dir(root),
        libraries=tuple(map(Path, report.get("libraries", ()))),
        origin=origin,
    )


def _header_dir(root: Path) -> Path:
    """Return the folder that really holds ATen's headers. In conda it is outside the package."""
    if (root / "include/ATen").exists():
        return (root / "include/ATen").resolve().parent
    return (root / "lib/libc10.so").resolve().parents[1] / "include"


def _needed_macros(reported: dict[str, str | None]) -> dict[str, str]:
    """Return the pybind11 ABI macros that an extension must define.

    pybind11 3 needs none, and a torch that was built with it reports values that would break it.
    """
    if not (reported.get("PYBIND11_BUILD_ABI") or "").startswith("_cxxabi"):
        return {}
    return {name: value for name, value in reported.items() if value}


def _usual_standard(version: str) -> int:
    """Return a release's C++ standard, for repackaged torches that ship no CMake files."""
    return 20 if release_of(version) >= (2, 13) else 17


def _damaged(root: Path, what: str) -> BuildError:
    return BuildError(f"the torch in {root} is incomplete: {what}. Reinstall torch.")


def library_sizes(torch: Torch) -> list[int]:
    """Return the sizes of torch's libraries, which tell two builds of one version apart.

    Unlike modification times, sizes are the same on every node that shares a cache.
    """
    return [path.stat().st_size for path in sorted(torch.lib_dir.glob("lib*.so"))]
