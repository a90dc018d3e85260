"""The real flash-attn for one GPU, with `kernels` and whole: `make test-flash-attn`.

The compiler cache outlasts a run, so a build that was stopped resumes.
"""

import hashlib
import re

import pytest

from backend.support import ROOT, cli, only, run
from matrix.environments import CUDA_13_TORCH
from stack.targets import HOME, copy_of
from support.manual import manual_block

SECONDS = 12 * 3600
pytestmark = pytest.mark.timeout(SECONDS)
SETTING = manual_block("install.md", "packages.flash-attn]")
ON_STAND_IN = {
    "LD_PRELOAD": ROOT / "build/cuda-stand-in/libcuda.so.1",
    "PYTHONPATH": ROOT / "tests/cuda_stand_in",
}
# The stand-in for CUDA runs no kernel, but it takes a call as far as the launch.
CALLS = """
import torch, flash_attn_2_cuda as m
def attempt(name, dtype, size, dropout=0.0, softcap=0.0, alibi=None, causal=False):
    q = torch.empty(1, 128, 2, size, dtype=dtype, device="cuda")
    sums, rest = torch.empty(1, 2, 128, device="cuda"), (0.1, causal, -1, -1, softcap)
    calls = {
        "fwd": lambda: m.fwd(q, q, q, None, alibi, dropout, *rest, False, None),
        "bwd": lambda: m.bwd(*[q] * 5, sums, q, q, q, alibi, dropout, *rest, False, None, None),
        "split": lambda: m.fwd_kvcache(q, q, q, *[None] * 8, alibi, None, *rest, False, 2),
    }
    try:
        calls[name]()
        print("launched")
    except RuntimeError as error:
        print(str(error).splitlines()[0])
"""


def install(venv, folder, setting):
    (folder / "pyproject.toml").write_text(setting)
    words = ["install", "flash-attn==2.8.3.post2", "-Ctorch.archs=9.0", venv.setting]
    env = {"TORCH_EXT_BUILD_CACHE_DIR": HOME / "cache"}
    print((result := cli(*words, env=env, cwd=folder, seconds=SECONDS)).text)
    venv.execute("import flash_attn")
    return result


def device_code(venv, folder):
    """Return a digest of each kernel's machine code, by name."""
    tool = only(venv.site, "triton/backends/nvidia/bin/cuobjdump")
    binary, listing = only(venv.site, "flash_attn_2_cuda*.so"), folder / "sass"
    script = 'PATH="${0%/*}:$PATH" "$0" -sass "$1" > "$2"'
    run("sh", "-c", script, tool, binary, listing, seconds=SECONDS)
    digests, digest = {}, hashlib.sha256()
    with listing.open() as lines:
        for line in lines:
            if name := re.search(r"Function : (\S+)", line):
                digest = digests[name[1]] = hashlib.sha256()
            elif "/* 0x" in line:
                digest.update(line.rpartition("/* 0x")[2].encode())
    listing.unlink()
    return {name: digest.hexdigest() for name, digest in digests.items()}


@pytest.fixture
def venv(tmp_path):
    return copy_of(CUDA_13_TORCH, tmp_path / "venv")


def test_every_kernel_that_is_left_out_raises(venv, tmp_path):
    install(venv, tmp_path, SETTING)
    cases = [
        (f"{way!r}, torch.{dtype}, {size}, causal={causal}", f"flash_{stem}_hdim{size}_{short}")
        for way, stem in (("fwd", "fwd"), ("bwd", "bwd"), ("split", "fwd_split"))
        for dtype, short in (("bfloat16", "bf16"), ("float16", "fp16"))
        for size in (32, 64, 96, 128, 192, 256)
        for causal in (False, True)
        if (short, size) != ("bf16", 128)
    ]
    slopes = "torch.empty(2, device='cuda')"
    for name, value in (("dropout", "0.1"), ("softcap", "1.0"), ("alibi", slopes)):
        ways = ["fwd", "bwd", *["split"] * (name != "dropout")]
        cases += [(f"{w!r}, torch.bfloat16, 128, {name}={value}", f"Take {name} out") for w in ways]
    code = CALLS + "".join(f"attempt({arguments})\n" for arguments, _ in cases)
    lines = venv.execute(code, env=ON_STAND_IN).stdout.splitlines()
    for (arguments, expected), line in zip(cases, lines, strict=True):
        assert expected in line and "`kernels` in [tool." in line, arguments
    assert len(set(lines)) == 66 + 3
    assert (
        "only the kernels dtype=bf16 head-dim=128" in cli("check", "--installed", venv.setting).text
    )


@pytest.mark.slow
def test_the_kernels_that_are_kept_are_those_of_a_whole_build(venv, tmp_path):
    install(venv, tmp_path, SETTING)
    part = device_code(venv, tmp_path)
    install(venv, tmp_path, "")
    whole = device_code(venv, tmp_path)
    assert part and part.items() < whole.items()
