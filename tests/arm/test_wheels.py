"""shm-tensor and causal-conv1d, built on Arm and run on a kernel with pages of 64 KiB."""

import re
import shutil

from arm.system import RIG, command, in_guest, on_arm, variables
from backend.support import ROOT, only, run
from support.megatron_versions import installed

OUT = ROOT / "build/arm"
IMPORTS = """
import mmap, platform, torch, causal_conv1d, causal_conv1d_cuda, shm_tensor._C
forward = causal_conv1d_cuda.causal_conv1d_fwd
print(platform.machine(), mmap.PAGESIZE, torch.__version__, forward.__name__)
"""


def test_the_core_passes_its_tests(venv, work):
    env, folder = variables(venv), work / "native"
    options = ["-GNinja", "-DCMAKE_CXX_FLAGS=-O2", "-DSHM_TENSOR_RDMA=ON"]
    on_arm("cmake", "-S", ROOT / "tests/native", "-B", folder, *options, env=env)
    on_arm("cmake", "--build", folder, "--target", "native_tests", env=env)
    assert "Status: SUCCESS" in in_guest(folder / "native_tests").stdout


def quick_toolkit(folder):
    """Return Arm's toolkit with x86's device compilers, which take 25 minutes less."""
    run("cp", "--archive", "--link", only(RIG, "cache/*-aarch64/toolkits/13.0"), folder)
    version = re.search(r"V(13[\d.]+)", on_arm(folder / "bin/nvcc", "--version").stdout)[1]
    for package, program in (("nvidia-nvvm", "nvvm/bin/cicc"), ("nvidia-cuda-nvcc", "bin/ptxas")):
        (folder / program).unlink()
        shutil.copy(installed(f"{package}=={version}") / "nvidia/cu13" / program, folder / program)
    return folder


def test_both_wheels_are_built_installed_and_imported(venv, work):
    shutil.rmtree(OUT, ignore_errors=True)
    strict = "-Ccmake.define.SHM_TENSOR_WERROR=ON"
    command(venv, "wheel", ROOT, "-o", OUT, "-Ctorch.archs=9.0", "-Ctorch.cuda=on", strict)
    quick = f"-Ctorch.cuda-home={quick_toolkit(work / 'toolkit')}"
    command(venv, "wheel", "causal-conv1d==1.7.0", "-o", OUT, "-Ctorch.archs=9.0", quick)
    wheels = [only(OUT, f"{name}-*-linux_aarch64.whl") for name in ("causal_conv1d", "shm_tensor")]
    report = command(venv, "check", *wheels).stdout
    assert report.count("GPU code for 9.0") == 2 and "warning: machine" not in report
    on_arm(venv.python, "-m", "pip", "install", "--no-deps", *wheels)
    said = in_guest(venv.python, "-c", IMPORTS).stdout
    assert said.endswith("aarch64 65536 2.14.1+cu130 causal_conv1d_fwd\n")
    print(in_guest(venv.root / "bin/shm-tensor", "selftest").stdout)
