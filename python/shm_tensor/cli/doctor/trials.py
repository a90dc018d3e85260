"""Runs a trial in a process of its own, and reads the finding that it prints as JSON."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

from .findings import Finding, failure, warning


def start_trial(check: str, deadline: float, remedy: str) -> Iterator[Finding]:
    """Starts the module CHECK_trial, and returns an iterator that waits for its finding.

    `remedy` is for a trial that crashes.
    """
    alone = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    process = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.{check}_trial"],
        env=alone,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )

    def finish() -> Iterator[Finding]:
        yield _outcome(process, check, deadline, remedy)

    return finish()


def _outcome(process: subprocess.Popen[str], check: str, deadline: float, remedy: str) -> Finding:
    try:
        output, errors = process.communicate(timeout=max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return warning(check, "the trial did not end in time", "Run doctor again")
    for line in output.splitlines():  # Libraries print there too.
        with contextlib.suppress(ValueError, TypeError):
            return Finding(**json.loads(line))
    detail = f"the trial ended with status {process.returncode}"
    return failure(check, ": ".join([detail, *errors.strip().splitlines()[-1:]])[:400], remedy)
