"""The checks that work without the extension."""

import contextlib
import importlib
import importlib.util
import os
import platform
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from ..._native.stamp import read_stamp
from ...errors import ShmTensorError
from .findings import Finding, failure, ok, warning

_TRIAL = """
from shm_tensor.megatron import patch_checkpointing
from shm_tensor.cli.doctor.checkpoint_trial import try_checkpoint
try:
    try_checkpoint()
    print("ok")
except Exception as error:
    if not patch_checkpointing():
        raise
    try_checkpoint()
    print("patched", repr(error)[:200])
"""


def check_build() -> Finding:
    try:
        built_for = read_stamp()["torch"]["version"]
        for module in ("_torch_guard", "_native.extension"):
            importlib.import_module(f"shm_tensor.{module}")
    except ShmTensorError as error:
        return failure("build", str(error), "pip install .")
    except (ImportError, OSError) as error:
        return failure("build", str(error), read_stamp()["rebuild"])
    return ok(
        "build",
        f"shm-tensor {version('shm-tensor')} for torch {built_for} fits torch "
        f"{sys.modules['torch'].__version__}; Python {platform.python_version()}, "
        f"Linux {platform.release()}",
    )


def check_memlock() -> Iterator[Finding]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    may_lock_anything = int(capabilities, 16) >> 14 & 1  # CAP_IPC_LOCK
    if limit == resource.RLIM_INFINITY or may_lock_anything:
        yield ok("memlock", "unlimited")
    elif not any(Path("/dev/infiniband").glob("uverbs*")):
        yield ok("memlock", f"{limit >> 10} KiB, which matters only with an RDMA adapter")
    else:
        yield warning(
            "memlock",
            f"{limit >> 20} MiB, and each RDMA channel locks both ranks' pool_bytes",
            "ulimit -l unlimited, or docker run --ulimit memlock=-1",
        )


def check_launch() -> Iterator[Finding]:
    from ..._checks.launch import launch_problems, launch_variables

    variables = " ".join(f"{name}={value}" for name, value in launch_variables(os.environ).items())
    problems = launch_problems(os.environ)
    for problem in problems:
        detail, _, remedy = problem.partition(". ")
        yield failure("launch", detail, remedy or "Correct the variable")
    if not problems:
        yield ok("launch", variables or "no launcher's variables are set")


def start_python(
    arguments: list[str], deadline: float
) -> Callable[[], tuple[int | None, str, str]]:
    """Returns a function that gives the status (None if it was too slow), output and last error."""
    alone = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env=alone,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )

    def finish() -> tuple[int | None, str, str]:
        try:
            output, errors = process.communicate(timeout=max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return None, "", ""
        raised = [line for line in errors.splitlines() if "Error" in line or "shm-tensor:" in line]
        return process.returncode, output, (raised or [f"status {process.returncode}"])[-1][:400]

    return finish


def start_checkpoint_trial(deadline: float) -> Callable[[], Iterator[Finding]]:
    megatron = importlib.util.find_spec("megatron")
    folders = (megatron and megatron.submodule_search_locations) or []
    if not any(Path(folder, "core").is_dir() for folder in folders):
        return lambda: iter([ok("checkpoint", "not tried, as megatron-core is not installed")])
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return lambda: iter([])
    finish = start_python(["-c", _TRIAL], deadline)

    def findings() -> Iterator[Finding]:
        status, output, error = finish()
        verdict, _, cause = (output.splitlines() or [""])[-1].partition(" ")
        if status is None:
            yield warning(
                "checkpoint", "Megatron's save and load did not end in time", "Run doctor again"
            )
        elif status != 0:
            yield failure(
                "checkpoint", error, "Install a megatron-core that is newer than this torch"
            )
        elif verdict == "patched":
            yield warning(
                "checkpoint",
                f"Megatron's save works only when patched; otherwise {cause}",
                "Call shm_tensor.megatron.patch_checkpointing(), or use its launcher",
            )
        else:
            yield ok("checkpoint", "Megatron saves and loads")

    return findings
