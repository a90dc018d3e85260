"""The checks that work without the extension."""

import importlib
import importlib.util
import os
import platform
import resource
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions, version
from pathlib import Path

from ..._native.stamp import read_stamp
from ...errors import ShmTensorError
from .findings import Finding, failure, ok, warning
from .trials import start_trial


def check_build() -> Finding:
    try:
        built_for = read_stamp()["torch"]["version"]
        for module in ("_torch_guard", "_native.extension"):
            importlib.import_module(f"shm_tensor.{module}")
    except ShmTensorError as error:
        return failure("build", error.cause, error.remedy)
    except (ImportError, OSError) as error:
        return failure("build", str(error), read_stamp()["rebuild"])
    return ok(
        "build",
        f"shm-tensor {version('shm-tensor')} for torch {built_for} fits torch "
        f"{sys.modules['torch'].__version__}; Python {platform.python_version()}, "
        f"Linux {platform.release()}",
    )


def check_legacy_modules() -> Iterator[Finding]:
    """Says whose module each of MegatronApp's two names imports: MegatronApp's, or our drop-in."""
    for name in ("shm_tensor_new_rdma", "shm_tensor_new_rdma_pre_alloc"):
        spec = importlib.util.find_spec(name)
        path = Path(spec.origin) if spec and spec.origin else None
        is_ours = path and path.suffix == ".py" and b"shm_tensor._legacy" in path.read_bytes()
        if not is_ours:
            detail = f"{name} is {f'not the drop-in, but {path}' if path else 'missing'}"
            yield warning(
                "legacy",
                detail,
                f"For the drop-in: pip uninstall {name}, then install shm-tensor again",
            )
        elif any(distributions(name=name)):
            detail = f"{name} is the drop-in in {path}, which hides MegatronApp's own"
            yield warning("legacy", detail, f"pip uninstall {name}, or shm-tensor to use that one")
        else:
            yield ok("legacy", f"{name} is shm-tensor's drop-in")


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
        report = failure if problem.level == "failure" else warning
        yield report("launch", problem.cause, problem.remedy)
    if not problems:
        yield ok("launch", variables or "no launcher's variables are set")


def start_checkpoint_trial(deadline: float) -> Iterable[Finding]:
    megatron = importlib.util.find_spec("megatron")
    folders = (megatron and megatron.submodule_search_locations) or []
    if not any(Path(folder, "core").is_dir() for folder in folders):
        return [ok("checkpoint", "not tried, as megatron-core is not installed")]
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return []
    return start_trial("checkpoint", deadline, "Try a save in your own script for more")
