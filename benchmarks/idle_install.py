"""Times `install` and `wheelhouse` of five packages from an index with nothing to do, beside pip.

They are small sdists that link torch, installed in a venv that sees this Python's packages.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

BACKEND = Path(__file__).resolve().parents[1] / "build_backend"
NAMES = [f"ops{number}" for number in range(5)]
ROUNDS = 9
SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
setup(name="@NAME@", version="1", install_requires=["torch"],
      ext_modules=[CppExtension("@NAME@", ["m.cpp"])], cmdclass={"build_ext": BuildExtension})
"""
MODULE = """#include <Python.h>
#include <c10/util/Exception.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "@NAME@", nullptr, -1};
PyMODINIT_FUNC PyInit_@NAME@() {
  TORCH_CHECK(Py_IsInitialized());
  return PyModule_Create(&definition);
}
"""


def seconds(command: list[str], env: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True, timeout=3600)
    return time.perf_counter() - start


def main(folder: Path) -> None:
    for name in NAMES:
        (source := folder / f"{name}-1").mkdir()
        for file, text in (("setup.py", SETUP), ("m.cpp", MODULE)):
            (source / file).write_text(text.replace("@NAME@", name))
        shutil.make_archive(str(folder / "index" / source.name), "gztar", folder, source.name)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    site = next(folder.glob("venv/lib/*/site-packages"))
    (site / "base.pth").write_text(sysconfig.get_path("platlib"))
    env = {**os.environ, "PYTHONPATH": str(BACKEND), "TORCH_EXT_BUILD_CACHE_DIR": str(folder)}
    env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder / "index")}
    python, words = str(folder / "venv/bin/python"), ["install", "-q", *(f"{n}==1" for n in NAMES)]
    ours = [python, "-m", "torch_ext_build", *words, "--no-isolation"]
    seconds(ours, env)
    rounds = [
        (seconds(ours, env), seconds([python, "-m", "pip", *words], env)) for _ in range(ROUNDS)
    ]
    own, pips = map(statistics.median, zip(*rounds, strict=True))
    print(f"median {own:.2f} s, pip {pips:.2f} s, ratio {own / pips:.2f}")
    words[0], output = "wheelhouse", ["--no-isolation", "-o", str(folder / "house")]
    ours = [python, "-m", "torch_ext_build", *words, *output]
    _, *later = (seconds(ours, env) for _ in range(1 + ROUNDS))
    print(f"wheelhouse: median {statistics.median(later):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
