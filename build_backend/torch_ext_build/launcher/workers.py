"""Runs one compile under the `workers` prefix, together with its look-up in the compiler cache.

The two sides talk through a folder of the step's own, so the prefix need pass on no variable,
folder, quoting or status. The step has its own journal too, as appends from two hosts can collide.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable

from . import (
    JOURNAL_VARIABLE,
    REPORT_VARIABLE,
    SCHEDULER_VARIABLE,
    WORKERS_VARIABLE,
    journal,
    process,
)
from .command import Command, is_inside
from .costs import name_of
from .files import read_text, which, write_atomically
from .inputs import inputs_of
from .invocation import Invocation

_ATTEMPTS = 3
_MISSING_HEADER = re.compile(r"error: (?:(?P<a>\S+): No such file|'(?P<b>\S+)' file not found)")
_INHERITED = ("guessed-gpu",)  # the entries of the journal that a compile reads


def prefix_environ(environ: dict[str, str]) -> dict[str, str]:
    """Return the prefix's environment. It has the scheduler's variables, which a build may not."""
    return {**environ, **json.loads(environ.get(SCHEDULER_VARIABLE, "{}"))}


def submit(call: Invocation) -> process.Outcome:
    """Run this launcher's command on a worker. A step that gives no answer is tried again."""
    command = call.command
    prefix, name = json.loads(os.environ[WORKERS_VARIABLE])["prefix"], name_of(command.sources[0])
    entry, environ = f"{os.path.dirname(sys.argv[0])}/launch", prefix_environ(dict(os.environ))
    for attempt in range(1, _ATTEMPTS + 1):
        step = tempfile.mkdtemp(prefix="step-", dir=os.path.dirname(os.environ[JOURNAL_VARIABLE]))
        try:
            _write_job(step)
            argv = [which(prefix[0], environ.get("PATH", "")), *prefix[1:], entry, "step", step]
            # srun takes one SIGINT as a request for its status.
            ended = process.run(argv, environ, stop_signal=signal.SIGTERM)
            outcome = _read_answer(step, command)
        finally:
            shutil.rmtree(step, ignore_errors=True)
        if outcome:
            lacks = outcome.status and _MISSING_HEADER.search(os.fsdecode(outcome.messages))
            if lacks and inputs_of(call):
                cure = "Install it there too, or put it on a shared file system"
                return _fail_build(f"a worker lacks {lacks['a'] or lacks['b']}, for {name}. {cure}")
            return outcome
        said = "; ".join(os.fsdecode(ended.messages).strip().splitlines()[-3:])
        said = said or f"status {ended.status}"
        if attempt < _ATTEMPTS:
            journal.record("warning", f"the worker for {name} was lost ({said}): trying again")
    cure = "Check the `workers` setting, and its limits on memory and time"
    return _fail_build(f"{_ATTEMPTS} workers in turn gave no answer ({said}) for {name}. {cure}")


def _fail_build(text: str) -> process.Outcome:
    """Fail the whole build. A setup.py could take one failed compile for a missing feature."""
    journal.record("fatal", f"{text}.")
    return process.Outcome(1, os.fsencode(f"error: {text}.\n"))


def _write_job(step: str) -> None:
    os.mkdir(own := f"{step}/journal")
    for kind in _INHERITED:
        write_atomically(f"{own}/{kind}", "".join(f"{entry}\n" for entry in journal.read(kind)))
    environ = {**os.environ, JOURNAL_VARIABLE: own, REPORT_VARIABLE: "1"}
    job = json.loads(environ.pop(WORKERS_VARIABLE))
    for name in (*job["secrets"], SCHEDULER_VARIABLE):  # which only the prefix may pass on
        environ.pop(name, None)
    os.umask(umask := os.umask(0o077))
    job |= {"words": sys.argv[1:], "cwd": os.getcwd(), "environ": environ, "umask": umask}
    write_atomically(f"{step}/job", json.dumps({**job, "prefix": None}), 0o600)


def _read_answer(step: str, command: Command) -> process.Outcome | None:
    # Listing a folder makes NFS forget that a file was missing.
    if "answer" not in os.listdir(step):
        return None
    answer = json.loads(read_text(f"{step}/answer"))
    if not answer["status"]:
        os.listdir(os.path.dirname(command.output) or ".")
    for kind, entries in answer["journal"].items():
        journal.record(kind, *entries)
    outcome = process.Outcome(answer["status"], os.fsencode(answer["messages"]))
    outcome.output = os.fsencode(answer["output"])
    return outcome


def serve(step: str, launch: Callable[[list[str]], process.Outcome]) -> process.Outcome:
    """Run a step's job on the worker, in the build's environment, and write the answer."""
    with open(f"{step}/job", "rb") as file:
        job = json.load(file)
    if os.environ.get(JOURNAL_VARIABLE) != job["environ"][JOURNAL_VARIABLE]:
        os.chdir(job["cwd"])
        os.umask(job["umask"])
        secrets = {name: os.environ[name] for name in job["secrets"] if name in os.environ}
        process.replace_self([sys.executable, "-IS", *sys.argv], job["environ"] | secrets)
    threading.Thread(target=_stop_when_withdrawn, args=[step], daemon=True).start()
    outcome, host = launch(job["words"]), os.uname().nodename
    used = [*journal.read("tool"), *journal.read("read")]
    own = [p for p in used if not any(is_inside(p, each) for each in job["shared"])]
    journal.record("worker-file", *(f"{digest_of_file(path)} {host} {path}" for path in own))
    journal.record("step", f"{sum(os.times()[:4]):.2f} {step}")
    kinds = set(os.listdir(f"{step}/journal")) - {"tool", "read", "included"}
    answer = {
        "status": outcome.status,
        "output": os.fsdecode(outcome.output),
        "messages": os.fsdecode(outcome.messages),
        "journal": {kind: journal.read(kind) for kind in kinds if "meaning-" not in kind},
    }
    write_atomically(f"{step}/answer", json.dumps(answer))
    return process.Outcome()


def digest_of_file(path: str) -> str:
    return hashlib.sha256(os.fsencode(read_text(path))).hexdigest()[:16]


def _stop_when_withdrawn(step: str) -> None:
    """End a step that the build has given up. A prefix such as ssh passes on no signal."""
    while os.path.exists(f"{step}/job"):
        time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
