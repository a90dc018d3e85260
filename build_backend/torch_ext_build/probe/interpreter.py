"""What a Python interpreter says about itself, without importing torch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._util.errors import BuildError
from .._util.run import CommandResult, run
from ..spec.facts import Interpreter

SCRIPTS = Path(__file__).with_name("scripts")


def run_script(
    python: Path, script: Path, environ: Mapping[str, str], seconds: float
) -> dict[str, Any]:
    """Run a script in `python`, and return the JSON report that it prints."""
    return report_in(run([python, script], env=environ, seconds=seconds))


def report_in(result: CommandResult) -> dict[str, Any]:
    if not result.ok:
        raise BuildError(result.error_summary)
    for line in reversed(result.output.splitlines()):
        if line.startswith("torch-ext-build:"):
            report: dict[str, Any] = json.loads(line.partition(":")[2])
            return report
    raise BuildError("it does not answer as Python does")


def inspect_interpreter(python: Path, environ: Mapping[str, str]) -> Interpreter:
    report = run_script(python, SCRIPTS / "report_interpreter.py", environ, seconds=60)
    return Interpreter(
        # Never resolved: a venv's python is a link to an interpreter that lacks its packages.
        executable=Path(os.path.abspath(report["executable"])),
        abi=report["abi"],
        sys_path=tuple(map(Path, report["sys_path"])),
        torch_dir=Path(report["torch_dir"]) if report["torch_dir"] else None,
        environ=environ,
        install_dir=Path(report["install_dir"]),
        variables=report["variables"],
        loaded=tuple(map(Path, report["loaded"])),
        version=report["version"],
    )
