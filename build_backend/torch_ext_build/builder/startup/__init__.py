"""Start-up code for every Python process of a build, which makes a setup.py follow the plan."""

from __future__ import annotations

import functools
import gc
import json
import os
from importlib.machinery import EXTENSION_SUFFIXES

from . import downloads, imports, packages, setuptools_patches, torch_patches
from .options import STARTUP_VARIABLE, Options

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@functools.cache  # a build inside a build reaches here twice, and the inner one's options count
def start() -> None:
    """Install the patches, if this process is part of a build and has the target's Python ABI."""
    if STARTUP_VARIABLE not in os.environ:
        return
    options: Options = json.loads(os.environ[STARTUP_VARIABLE])
    if options["python_abi"] not in EXTENSION_SUFFIXES[0]:
        return  # some tool's own Python
    imports.after_import(
        "setuptools.command.build_ext", lambda module: setuptools_patches.patch(module, options)
    )
    if "run" in options:
        packages.apply_settings(options["run"]["settings_command"])
        # Such a process may be training, so its GPUs and variables are not faked.
        imports.after_import(
            "torch.utils.cpp_extension", lambda module: _under_run(module, options)
        )
        return
    # Collecting torch's objects is a fifth of a short setup.py's time: at its import, and at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    imports.after_import("torch", lambda _: gc.freeze())
    if downloads.NO_WHEELS_VARIABLE in os.environ:
        imports.after_import("urllib.request", downloads.refuse_wheels)
    imports.expose_target(options["sys_path"], options["torch_parent"])
    if not options["is_rocm"]:
        imports.after_import("torch", lambda torch: torch_patches.fake_planned_gpus(torch, options))
    imports.after_import(
        "torch.utils.cpp_extension", lambda helpers: torch_patches.follow_plan(helpers, options)
    )


def _under_run(helpers: object, options: Options) -> None:
    from .jit import follow_plan_at_run_time  # late: this runs at every Python start

    follow_plan_at_run_time(helpers, options)
