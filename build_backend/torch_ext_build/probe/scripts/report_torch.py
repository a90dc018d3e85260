"""Runs in the target interpreter: imports its torch and reports how it was built."""

import gc
import importlib
import json
import os

if __name__ == "__main__":
    gc.disable()  # it would take a tenth of the import
    torch = importlib.import_module("torch")
    native = torch._C
    macros = ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI")
    with open("/proc/self/maps", "rb") as maps:
        mapped = {os.fsdecode(line.split(None, 5)[-1].rstrip(b"\n")) for line in maps}
    report = {
        "libraries": sorted(path for path in mapped if path[:1] == "/" and ".so." in path),
        "version": str(torch.__version__),
        "git_version": getattr(torch.version, "git_version", None),
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
        "cxx11_abi": bool(native._GLIBCXX_USE_CXX11_ABI),
        # torch.cuda.get_arch_list() is empty on a machine with no GPU.
        "archs": getattr(native, "_cuda_getArchFlags", str)() or "",
        "pybind11": {name: getattr(native, "_" + name, None) for name in macros},
    }
    print("\ntorch-ext-build:" + json.dumps(report), flush=True)
    os._exit(0)  # torch's teardown only costs time
