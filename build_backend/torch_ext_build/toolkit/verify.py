"""Tests a toolkit by compiling a kernel, and names any part that it lacks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .._util.files import digest_of, scratch_folder
from .._util.run import run
from ..spec.facts import VIEWS_NVCC, Toolkit
from ..spec.known_errors import cure_for

# cuda_fp16.h needs CCCL, and only a real compile runs cicc and ptxas.
_KERNEL = "#include <cuda_fp16.h>\n__global__ void twice(__half* x) { *x = __hadd(*x, *x); }\n"
_SECONDS = 300
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def verify_toolkit(
    toolkit: Toolkit,
    view: Path,
    hosts: Sequence[str],
    cxx_standard: int,
    environ: Mapping[str, str],
) -> Toolkit:
    """Return the toolkit with the first host compiler that works, or else with `problem` set."""
    toolkit = replace(toolkit, view=view)
    errors = []
    for host in hosts:
        error = _compile_kernel(view, host, cxx_standard, environ)
        if error is None:
            _add_driver_stub(view, host)
            return replace(toolkit, host_compiler=host)
        if problem := cure_for(error, "system", cuda=toolkit.version):
            return replace(toolkit, problem=problem, suits_system=False)
        if problem := cure_for(error, "toolkit", toolkit=toolkit.root, cuda=toolkit.version):
            return replace(toolkit, problem=problem)
        errors.append(error.split(" The nvcc flag ")[0].split("#error -- ")[-1])
    return replace(
        toolkit,
        problem=f"nvcc {toolkit.version} cannot compile with {hosts[0]} ({errors[0]}). "
        "Install a compiler that it accepts and set CUDAHOSTCXX to it",
    )


def _compile_kernel(
    view: Path, host: str, cxx_standard: int, environ: Mapping[str, str]
) -> str | None:
    """Return nvcc's error, if any. A success is cached until either compiler changes."""
    dates = [os.path.getmtime(path) for path in (host, view / VIEWS_NVCC) if os.path.exists(path)]
    key = digest_of(host, dates, cxx_standard, [environ.get(name) for name in _FLAG_VARIABLES])
    marker = view / "proved" / key
    if marker.exists():
        return None
    with scratch_folder(view) as scratch:
        (scratch / "kernel.cu").write_text(_KERNEL, encoding="utf-8")
        flags = ["-ccbin", host, f"-std=c++{cxx_standard}", "-c", "-o", str(scratch / "kernel.o")]
        env = {**environ, "TMPDIR": str(scratch)}
        result = run([view / VIEWS_NVCC, *flags, scratch / "kernel.cu"], env=env, seconds=_SECONDS)
    if not result.ok:
        return result.error_summary
    marker.parent.mkdir(exist_ok=True)
    marker.touch()
    return None


def _add_driver_stub(view: Path, compiler: str) -> None:
    """Build a stub libcuda.so from CUDA's headers, for a toolkit that has none, such as pip's."""
    stub = view / "lib64/stubs/libcuda.so"
    if (stub.exists() and stub.stat().st_size) or not (view / "include/cuda.h").exists():
        return
    headers = b"".join(path.read_bytes() for path in view.glob("include/cuda*.h"))
    names = sorted({name.decode() for name in re.findall(rb"\bcu[A-Z]\w+", headers)})
    # The per-thread variants' names are pasted together by macros.
    functions = {name + suffix for name in names for suffix in ("", "_ptds", "_ptsz")}
    aliases = (
        f'int {name}(void) __attribute__((alias("refuse")));\n' for name in sorted(functions)
    )
    with scratch_folder(view) as scratch:
        source = f"static int refuse(void) {{ return {_STUB_ERROR}; }}\n{''.join(aliases)}"
        (scratch / "stub.c").write_text(source, encoding="utf-8")
        flags = ["-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-x", "c"]
        if run([compiler, *flags, scratch / "stub.c", "-o", scratch / stub.name]).ok:
            stub.parent.mkdir(parents=True, exist_ok=True)
            (scratch / stub.name).replace(stub)
