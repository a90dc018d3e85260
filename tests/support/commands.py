"""Runs programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=None, seconds=240, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(ranks, *arguments, **options):
    launch = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return python(
        "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", *arguments, **options
    )
