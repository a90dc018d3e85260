"""The environment of a command that `run` starts. It outlives us, and may be a training job."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from ..builders.any_backend import plan_variables
from ..model.plan import Plan
from ..runtime.launcher.costs import COSTS_VARIABLE
from ..runtime.startup.options import STARTUP_VARIABLE, RunOptions
from ..toolkit.launcher import install_launcher, prepend


def command_environment(
    plan: Plan,
    cache: Path,
    environ: Mapping[str, str],
    fetch_command: list[str] | None,
    *,
    python_first: bool,
) -> dict[str, str]:
    """Return `environ` with the plan, the view and the launcher.

    With `python_first`, the target's programs come before any others of their names.
    """
    # As for an editable install: what is compiled is loaded where it lies.
    launcher = install_launcher(plan, cache, editable=True, own_cmake=False)
    result = dict(environ)
    if python_first:
        result["PATH"] = prepend(plan.target.interpreter.executable.parent, environ.get("PATH"))
    variables = plan_variables(plan, Path.cwd(), result, compiling=True)
    del variables["PYTHONUNBUFFERED"]
    options = json.loads(variables.pop(STARTUP_VARIABLE))
    result |= variables
    result |= launcher.variables(result)
    result[COSTS_VARIABLE] = str(cache / "costs" / "_run.tsv")

    changed = [STARTUP_VARIABLE, *(name for name in result if result[name] != environ.get(name))]
    run: RunOptions = {
        "key": _module_key(plan, launcher.folder),
        "cache": str(cache),
        "fetch_command": fetch_command,
        "folder": str(Path.cwd()),
        "replaced": {name: environ.get(name) for name in changed},
    }
    return {**result, STARTUP_VARIABLE: json.dumps({**options, "run": run})}


def _module_key(plan: Plan, launcher: Path) -> str:
    """Return a name that changes whenever a module from an earlier run must not be reused."""
    # ninja ignores torch's headers, and a vendor may rebuild torch under one version. The size is
    # the same on each node that shares the modules' folder, which a time need not be.
    sizes = [path.stat().st_size for path in sorted(plan.torch.lib_dir.glob("lib*.so"))]
    identity = [launcher, plan.target.interpreter.abi, plan.torch.git_version, sizes]
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]
    return f"torch-{'.'.join(map(str, plan.torch.release))}-{digest}"
