"""shm-tensor doctor. It imports the extension only after the guard has accepted it."""

import argparse
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict

from ..variables import bad_variables
from . import environment
from .findings import Finding, failure, warning

# The time for the checks. It keeps the whole command within 30 s.
_SECONDS = 26.0
# A check that takes time is a generator, so that its work is done on the thread that reads it.
_Check = Iterable[Finding]


def _run_side_by_side(checks: dict[str, _Check], deadline: float) -> tuple[list[Finding], bool]:
    """Runs each check on a thread. Returns the findings, and whether all ended in time."""
    found: dict[str, list[Finding]] = {name: [] for name in checks}

    def run_one(name: str) -> None:
        try:
            for finding in checks[name]:
                found[name].append(finding)
        except Exception as error:
            found[name].append(failure(name, repr(error), "Report this output as a bug"))

    threads = {name: threading.Thread(target=run_one, args=(name,), daemon=True) for name in checks}
    for thread in threads.values():
        thread.start()
    for thread in threads.values():
        thread.join(max(deadline - time.monotonic(), 0))
    late = [name for name, thread in threads.items() if thread.is_alive()]
    for name in late:
        found[name].append(warning(name, "the check did not finish in time", "Run doctor again"))
    return [finding for name in checks for finding in found[name]], not late


def _examine(deadline: float) -> tuple[list[Finding], bool]:
    # First, because its process takes longest.
    checkpoint = environment.start_checkpoint_trial(deadline - 1)
    build = environment.check_build()
    errors = bad_variables(with_extension=build.status == "ok")
    variables = [failure("variables", error, "Correct or unset it") for error in errors]
    checks: dict[str, _Check] = {"memlock": environment.check_memlock()}
    checks["legacy"] = environment.check_legacy_modules()
    if importlib.util.find_spec("torch") is not None:
        checks["launch"] = environment.check_launch()
    if build.status == "ok" and not variables:  # With a bad variable, every transfer would fail.
        from . import transfers

        checks |= transfers.checks(deadline - 1)
    findings, all_ended = _run_side_by_side(checks | {"checkpoint": checkpoint}, deadline)
    return [build, *variables, *findings], all_ended


def run(arguments: argparse.Namespace) -> int:
    # `explain` would take the trials' records for a newer run of the user's job.
    os.environ.pop("SHM_TENSOR_TRACE_DIR", None)
    findings, all_ended = _examine(time.monotonic() + _SECONDS)
    status = int(any(finding.status == "failure" for finding in findings))
    rank = os.environ.get("RANK") if "TORCHELASTIC_RUN_ID" in os.environ else None
    if arguments.json:
        checks = [asdict(finding) for finding in findings]
        report = {"ok": status == 0, "rank": rank and int(rank), "checks": checks}
        text = json.dumps(report, indent=None if rank else 2)
    else:
        prefix = f"[rank {rank}] " if rank else ""
        text = "\n".join(prefix + finding.line() for finding in findings)
    # One write, so that ranks do not interleave.
    sys.stdout.write(text + "\n")
    sys.stdout.flush()
    if not all_ended:
        os._exit(status)  # A check that is stuck in a driver would hold up the exit too.
    return status
