"""Runs the shell commands of shm-tensor's pages, as they are written there."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.commands import ROOT, python
from support.manual import PAGES, blocks, manual_block
from support.megatron_versions import NEWEST, cache_folder, megatron_path

# torchrun reads its options from these. Its default port could be taken by another test.
ON_A_FREE_PORT = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}


@pytest.fixture
def clone(tmp_path):
    """Returns a working folder with the parts of a clone that the commands name."""
    folder = tmp_path / "clone"
    folder.mkdir()
    for name in ("examples", "python"):
        (folder / name).symlink_to(ROOT / name)
    return folder


@pytest.fixture
def shell(clone, tmp_path):
    """Returns a function that runs a script in a new venv, which sees this one's packages."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    packages = [path for path in sys.path if Path(path).name == "site-packages"]
    (site / "borrowed.pth").write_text("\n".join(packages))
    for program, module in (("pip", "pip"), ("torchrun", "torch.distributed.run")):
        script = home / "bin" / program
        script.write_text(f'#!/bin/sh\nexec python -m {module} "$@"\n')
        script.chmod(0o755)
    path = os.pathsep.join([str(home / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]])

    def run(script, **variables):
        result = subprocess.run(
            ["bash", "-euc", script],
            cwd=clone,
            env={**os.environ, **ON_A_FREE_PORT, "PATH": path, "OMP_NUM_THREADS": "1", **variables},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


def offline_pip_with_megatron():
    """Returns variables with which pip finds megatron-core's wheel, downloaded on first use."""
    folder = cache_folder() / "wheels" / sys.implementation.cache_tag
    if not list(folder.glob(f"megatron_core-{NEWEST}-*.whl")):
        python("-m", "pip", "download", "--no-deps", "-d", folder, f"megatron-core=={NEWEST}")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder.as_uri(), "PIP_COMPILE": "0"}


def test_the_megatron_example_trains_through_the_launcher_and_logs_its_hop(shell):
    script = manual_block("tensors.md", "examples/megatron_gpt/train.py")
    result = shell(script, **offline_pip_with_megatron())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 4
    (line,) = re.findall("shm_tensor: (?!.*CUDA).*", result.stderr)
    assert line == "shm_tensor: pipeline hop 0 <-> 1 uses shm"
    assert f"`{line}`" in PAGES["tensors.md"].read_text()


@pytest.mark.slow
def test_explain_reads_the_megatron_examples_records(shell, clone):
    script = manual_block("hangs.md", "SHM_TENSOR_TRACE_DIR=traces")
    healthy = "Nothing is stuck in the records of 2 ranks. The slowest is stage"
    assert healthy in shell(script, PYTHONPATH=str(megatron_path(NEWEST))).stdout
    records = [file.read_text() for file in clone.glob("traces/rank-*")]
    assert ["backward microbatch 1" in text for text in records] == [True, True]
    assert (clone / "traces/timeline.json").is_file()

    assert healthy in shell(manual_block("hangs.md", "PYTHONPATH=python")).stdout
    # tests/explain asks ranks that are still running.
    asked = shell(manual_block("hangs.md", "--ask")).stdout
    assert healthy in asked and "No running rank answered" in asked


def test_the_selftest_runs_under_torchrun(shell):
    output = shell(manual_block("tensors.md", "-m shm_tensor selftest")).stdout
    assert output.count("ok  ") == 10 and output.count("selftest passed") == 2


def test_check_export_prints_what_the_page_shows(shell):
    output = shell(manual_block("tensors.md", "shm-tensor check-export")).stdout
    assert output in blocks("tensors.md", "text")


def test_the_targets_and_scripts_that_give_the_figures_and_the_support_table_exist():
    """They take hours together, so they are not run here."""
    figures, support = (PAGES[name].read_text() for name in ("performance.md", "support.md"))
    commands = [shlex.split(text) for text in re.findall(r"`([^`]*\bmake [^`]+)`", figures)]
    targets = {words[words.index("make") + 1] for words in commands}
    targets |= set(re.findall(r"`(?:make )?(test-[a-z-]+|fuzz)`", support))
    assert {"bench-transfers", "test-stack"} <= targets
    assert targets <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))
    scripts = re.findall(r"benchmarks/\w+\.py", figures)
    assert scripts and [name for name in scripts if not (ROOT / name).is_file()] == []
