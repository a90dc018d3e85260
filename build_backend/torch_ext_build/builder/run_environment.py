"""Makes the environment for the command that `run` starts, which may be a long training job."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from .._util.cache_prune import keep_while
from .._util.run import prepend
from ..launcher import COSTS_VARIABLE
from ..spec.plan import Plan
from .launcher import install_launcher
from .startup.options import STARTUP_VARIABLE, RunOptions
from .variables import plan_variables


def before_any_run(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment without what an enclosing `run` has set and nobody has changed."""
    outer = json.loads(environ.get(STARTUP_VARIABLE, "{}")).get("run", {})
    result = {name: v for name, v in environ.items() if not (outer and name == STARTUP_VARIABLE)}
    for name, (before, after) in outer.get("replaced", {}).items():
        if result.get(name) == after:
            result[name] = before
    return {name: value for name, value in result.items() if value is not None}


def command_environment(
    plan: Plan,
    cache: Path,
    environ: Mapping[str, str],
    fetch_command: list[str] | None,
    settings_command: list[str],
    *,
    python_first: bool,
) -> dict[str, str]:
    """Return `environ` with the plan, the toolkit view and the launcher added.

    `fetch_command` lets a run-time compile fetch a toolkit later. With `python_first`, the target's
    bin folder goes to the front of PATH.
    """
    # As in an editable install, modules are loaded from where they are built.
    launcher = install_launcher(plan, cache, environ, editable=True, own_cmake=False)
    keep_while(cache, Path(f"/proc/{os.getpid()}"), launcher.needs)
    result = dict(environ)
    if python_first:
        result["PATH"] = prepend(plan.target.interpreter.executable.parent, environ.get("PATH"))
    variables = plan_variables(plan, Path.cwd(), result, compiling=True, is_incremental=True)
    del variables["PYTHONUNBUFFERED"]
    options = json.loads(variables.pop(STARTUP_VARIABLE))
    result |= variables
    result |= launcher.variables(result)
    result[COSTS_VARIABLE] = str(cache / "costs" / "_run.tsv")

    changed = [name for name in result if result[name] != environ.get(name)]
    run: RunOptions = {
        "key": launcher.build_key,
        "cache": str(cache),
        "fetch_command": fetch_command,
        "settings_command": settings_command,
        "folder": str(Path.cwd()),
        "replaced": {name: [environ.get(name), result[name]] for name in changed},
    }
    return {**result, STARTUP_VARIABLE: json.dumps({**options, "run": run})}
