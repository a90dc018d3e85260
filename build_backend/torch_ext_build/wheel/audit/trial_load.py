"""Runs in the target interpreter: loads each binary of an unpacked wheel, in a fork of its own."""

from __future__ import annotations

import ctypes
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

_BESIDES = "Besides, importing"
_LOADED = 117  # a status that no module would exit with by itself, as it might with 0


def load_alone(path: str, module: str | None) -> None:
    """Load a binary as the extension module `module`, or as a plain library if that is None."""
    if module is None:
        ctypes.CDLL(path, os.RTLD_NOW)
        return
    loader = importlib.machinery.ExtensionFileLoader(module, path)
    spec = importlib.machinery.ModuleSpec(module, loader, origin=path)
    spec.has_location = True
    loader.exec_module(importlib.util.module_from_spec(spec))


def load_with_package(path: str, module: str | None, packages: list[str]) -> None:
    """Import the wheel's packages, which may preload libraries, and then load the binary."""
    errors = []
    for package in packages:
        try:
            importlib.import_module(package)
        except Exception as error:
            # An error that names the binary only repeats its own failure.
            if os.path.basename(path) not in str(error):
                errors.append(f"{_BESIDES} {package} fails with {type(error).__name__}: {error}")
    try:
        if module not in sys.modules:
            load_alone(path, module)
    except Exception:
        raise ImportError("".join(errors[:1])) from None


def failure_of(load: Callable[[], None], seconds: int) -> str | None:
    """Run `load` in a fork, and return why it failed, if it did. A crash or a hang counts."""
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as report:
        if not (child := os.fork()):
            signal.alarm(seconds)
            os.dup2(report.fileno(), 2)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what a module starts would hold our pipe
            try:
                load()
                os._exit(_LOADED)
            except BaseException as error:
                os.write(2, os.fsencode(f"\0{type(error).__name__}: {error}"))
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        text = " ".join(report.read().rpartition("\0")[2].split())[-1000:]
    if status == -signal.SIGALRM:
        return f"it did not finish loading within {seconds} s"
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)}). {text}".strip()
    return None if status == _LOADED else text or f"it exited with status {status}"


def try_all() -> dict[str, Any]:
    """Load each binary alone and, if that fails, after its packages. Return the report.

    The job comes on standard input, and may come long after torch has been imported.
    """
    try:
        importlib.import_module("torch")
    except Exception as error:
        return {"skipped": f"torch cannot be imported ({error})"}
    job = json.load(sys.stdin)
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        if job["driver_stub"]:
            ctypes.CDLL(job["driver_stub"])  # its soname satisfies whatever needs the driver
    sys.path.insert(0, job["root"])
    for file in os.listdir(job["root"]):
        if file.startswith("_torch_variants_") and file.endswith(".py"):  # a merged wheel's loader
            importlib.import_module(file.removesuffix(".py"))
    failures = {}
    for name, module in job["binaries"].items():
        path, seconds = os.path.join(job["root"], name), job["seconds"]
        failure = failure_of(partial(load_alone, path, module), seconds)
        with_package = partial(load_with_package, path, module, job["packages"])
        if failure and (again := failure_of(with_package, seconds)):
            _, besides, cause = again.partition(_BESIDES)
            is_new = "undefined symbol" in failure and "PyInit" not in failure and cause.strip()
            failures[name] = f"{failure}. {besides}{cause}" if is_new else failure
    return {"failures": failures}


if __name__ == "__main__":
    del sys.path[0]  # this folder
    gc.disable()  # it would take a tenth of torch's import
    print("\ntorch-ext-build:" + json.dumps(try_all()), flush=True)
    os._exit(0)  # torch's teardown only costs time
