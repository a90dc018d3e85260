"""What every Python of a build does as it starts, so that a setup.py sees the plan's world."""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from . import downloads, environ, imports, reads, setuptools_patches, torch_patches
from .options import STARTUP_VARIABLE, Options


def start() -> None:
    # A build inside a build reaches here twice, and the inner one's options count.
    if STARTUP_VARIABLE not in os.environ or any(map(imports.is_ours, sys.meta_path)):
        return
    options: Options = json.loads(os.environ[STARTUP_VARIABLE])
    if options["python_abi"] not in EXTENSION_SUFFIXES[0]:
        return  # some tool's own Python
    imports.after_import("setuptools.command.build_ext", setuptools_patches.list_peers)
    if "run" in options:
        # Such a process may be training, so it is told nothing untrue of GPUs or variables.
        imports.after_import(
            "torch.utils.cpp_extension", lambda module: _under_run(module, options)
        )
        return
    environ.install(options["guesses"])
    reads.watch_files()
    if downloads.NO_WHEELS_VARIABLE in os.environ:
        imports.after_import("urllib.request", downloads.refuse_wheels)
    imports.see_target(options["sys_path"], options["torch_parent"])
    if not options["is_rocm"]:
        imports.after_import("torch", lambda torch: torch_patches.answer_for_gpu(torch, options))
    imports.after_import(
        "torch.utils.cpp_extension", lambda helpers: torch_patches.follow_plan(helpers, options)
    )


def _under_run(helpers: object, options: Options) -> None:
    from .jit import follow_plan_at_run_time  # late, since every Python starts here

    follow_plan_at_run_time(helpers, options)
