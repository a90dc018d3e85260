"""The options that the backend passes to a build's Python processes, as JSON in one variable."""

from __future__ import annotations

from typing import TypedDict

STARTUP_VARIABLE = "_TORCH_EXT_BUILD_STARTUP"


class RunOptions(TypedDict):
    key: str  # names the folder of the modules that are compiled at run time
    cache: str
    fetch_command: list[str] | None  # runs the words after it under a plan with a fetched toolkit
    settings_command: list[str]  # prints the settings of a package, given its folder and Python
    folder: str  # where `run` was started
    replaced: dict[str, list[str | None]]  # each variable that `run` has set: before, and after


class _OnlyUnderRun(TypedDict, total=False):
    run: RunOptions


class Options(_OnlyUnderRun):
    python_abi: str
    sys_path: list[str]
    torch_parent: str
    is_rocm: bool
    compiling: bool  # false while only an sdist or metadata is made
    view: str | None
    why_no_cuda: str | None
    arch_list: str | None  # TORCH_CUDA_ARCH_LIST, if the backend has set it
    arch_flags: list[str]
    absent_gpus: list[tuple[int, int]]  # the planned GPUs, if none is visible
    claims_gpu: bool  # whether torch.cuda.is_available() answers for them too
    jobs: int  # for a build that sets no MAX_JOBS
    is_incremental: bool  # whether objects of an earlier build may stay
