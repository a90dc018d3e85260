"""Makes the environment for the command that `run` starts, which may be a long training job."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from .._util.environ import prepend
from ..launcher.costs import COSTS_VARIABLE
from ..probe.torch import library_sizes
from ..spec.plan import Plan
from .launcher import install_launcher
from .startup.options import STARTUP_VARIABLE, RunOptions
from .variables import plan_variables


def command_environment(
    plan: Plan,
    cache: Path,
    environ: Mapping[str, str],
    fetch_command: list[str] | None,
    *,
    python_first: bool,
) -> dict[str, str]:
    """Return `environ` with the plan, the toolkit view and the launcher added.

    `fetch_command` lets a run-time compile fetch a toolkit later. With `python_first`, the target's
    bin folder goes to the front of PATH.
    """
    # As in an editable install, modules are loaded from where they are built.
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
        # ninja ignores torch's headers, and a vendor may rebuild torch under one version.
        "key": launcher.build_key(plan, library_sizes(plan.torch)),
        "cache": str(cache),
        "fetch_command": fetch_command,
        "folder": str(Path.cwd()),
        "replaced": {name: environ.get(name) for name in changed},
    }
    return {**result, STARTUP_VARIABLE: json.dumps({**options, "run": run})}
