"""A build with no CUDA code. `make test-cuda-stand-in` runs this."""

import os

from support.commands import ROOT, python


def test_ipc_needs_no_nvcc_and_verify_says_that_it_does(tmp_path):
    install = ["install", "--no-index", "--no-build-isolation", "--no-deps", "--target", tmp_path]
    unoptimised = ["-C", "build-dir=build/no-toolkit/cmake", "-C", "cmake.build-type=None"]
    python("-m", "pip", *install, *unoptimised, "-C", "torch.cuda=off", ROOT, seconds=500)
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    result = python("-m", "shm_tensor", "selftest", "--device", "cuda", PYTHONPATH=path)
    assert "CUDA tensors: ipc" in result.stdout
    assert "with verify: staged: verify=True needs CUDA code" in result.stdout
    assert result.stderr.count("UserWarning: CUDA tensors go through host memory") == 2
