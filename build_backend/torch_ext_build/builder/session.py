"""Runs a project's own backend in a child process, with a lock, the launcher and the plan."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .._util.cache import program_folder
from .._util.cache_prune import keep_while
from .._util.errors import BuildError
from .._util.lock import BUILD_SECONDS, locked
from .._util.log import log, warn
from .._util.process import follow
from ..launcher import COSTS_VARIABLE, JOURNAL_VARIABLE, REPORT_VARIABLE, SOURCE_VARIABLE, journal
from ..probe.isolation import is_build_environment
from ..spec.build_spec import BuildSpec
from .cmake_caches import fresh_cmake_caches
from .diagnosis import diagnose
from .launcher import install_launcher
from .output import BuildOutput
from .variables import plan_variables
from .workers import build_folder, worker_variables

# The journal's entries for the wheel cache: files, header folders, library folders, and doubts.
REPORTED = ("read", "included", "searched", "unknown")


@dataclass
class Session:
    """The environment, scratch folder and journal for running one project's backend."""

    spec: BuildSpec
    scratch: Path
    environ: dict[str, str]
    build_key: str = ""  # changes whenever objects from an earlier build must not be reused
    lock: tuple[int, ...] = ()
    outputs: tuple[Path, ...] = ()
    _shown: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        (self.scratch / "journal").mkdir()
        (self.scratch / "tmp").mkdir()

    @property
    def root(self) -> Path:
        return self.spec.project.root

    def entries(self, kind: str) -> list[str]:
        """Return the journal's entries of one kind, from the launcher and from setup.py."""
        return journal.read(kind, self.scratch / "journal")

    def failures(self) -> list[list[str]]:
        """Return each failed compile or link: its file, a sentence that names it, and its error."""
        return [entry.split("\t", 2) for entry in self.entries("failed")]

    def reported(self) -> dict[str, list[str]]:
        """Return what the compilers and linkers have reported of their inputs, by kind."""
        return {kind: self.entries(kind) for kind in REPORTED}

    def run(
        self,
        cmd: Sequence[str | Path],
        cwd: str | None = None,
        extra_environ: Mapping[str, str] | None = None,
        *,
        stop_with_parent: bool = False,
    ) -> None:
        """Run the project's backend, and raise its first error. A runner for pyproject_hooks."""
        output = BuildOutput(self.root)

        def on_output(lines: list[str]) -> None:
            output.follow(lines)
            self._show_messages()

        environ = {
            **self.environ,
            **(extra_environ or {}),
            JOURNAL_VARIABLE: str(self.scratch / "journal"),
            "TMPDIR": str(self.scratch / "tmp"),  # so that a stopped compiler's files go too
        }
        status = follow(
            cmd,
            on_output,
            env=environ,
            seconds=BUILD_SECONDS,
            cwd=cwd or self.root,
            pass_fds=self.lock,
            stop_with_parent=stop_with_parent,
        )
        for text in self.entries("fatal"):
            raise BuildError(text)
        for text, module in map(json.loads, self.entries("error") if status else ()):
            relayed = BuildError(text)  # from our own backend, in the child
            relayed.missing_module = module
            raise relayed
        if status:
            error = f"Killed by signal {-status}" if status < 0 else output.first_error
            steps = (step for _, step, reason in self.failures() if reason in error)
            step, folders = next(steps, output.failed_command), [self.scratch.parent, *self.outputs]
            raise diagnose(error, step, self.root, self.spec.plan, folders)

    def call_hook(self, backend: str, hook: str, *arguments: object) -> Any:
        """Call one hook of `backend` in a child of this hook's process, and return its result."""
        result, script = self.scratch / "result.json", Path(__file__).with_name("call_hook.py")
        text = json.dumps(arguments, default=dict)
        self.run([sys.executable, script, backend, hook, text, result], stop_with_parent=True)
        return json.loads(result.read_bytes())

    def _show_messages(self) -> None:
        for kind, show in (("notice", log), ("warning", warn), ("message", _show_relayed)):
            for entry in (entry for entry in self.entries(kind) if entry not in self._shown):
                self._shown.add(entry)
                show(entry)


@contextlib.contextmanager
def open_session(
    spec: BuildSpec,
    *,
    compiling: bool = False,
    own_cmake: bool = False,
    writes_in_project: bool = True,
) -> Iterator[Session]:
    """Lock the project, install the launcher, and yield a session that follows the spec.

    With no plan, as for an sdist without torch, the environment stays as it is. `compiling` is
    false if only metadata or an sdist is made. `own_cmake` marks a project on our CMake backend.
    """
    root, plan, environ = spec.project.root, spec.plan, dict(spec.environ)
    with contextlib.ExitStack() as stack:
        session = Session(spec, stack.enter_context(build_folder(spec.settings)), environ)
        # A build inside a build of the same folder is under that one's lock.
        if writes_in_project and environ.get(SOURCE_VARIABLE) != str(root):
            session.lock = stack.enter_context(locked(root, partial(log, important=True)))
        if spec.source:
            environ[REPORT_VARIABLE] = "1"
        if plan:
            home, editable = program_folder(spec.settings.cache_root), spec.editable
            launcher = install_launcher(plan, home, environ, editable=editable, own_cmake=own_cmake)
            environ |= plan_variables(
                plan, root, environ, compiling=compiling, is_incremental=editable
            )
            environ |= {**launcher.variables(environ), SOURCE_VARIABLE: str(root)}
            environ[COSTS_VARIABLE] = str(home / "costs" / _costs_name(spec.project.name))
            session.build_key = launcher.build_key
            if compiling and spec.settings.worker_prefix:
                environ |= worker_variables(spec, plan, launcher, session.scratch)
            if compiling and editable:  # it may compile again by itself
                keep_while(home, root, launcher.needs)
            elif compiling and not own_cmake:
                tools = filter(is_build_environment, environ["PATH"].split(os.pathsep))
                temporary = [session.scratch, *spec.temporary_folders, *map(Path, tools)]
                stack.enter_context(fresh_cmake_caches(root, launcher.folder, temporary))
        yield session
        # An enclosing build, or our own command, judges the same wheel.
        for kind in (*REPORTED, "linked", "module", "kernels", "fatal"):
            journal.record(kind, *session.entries(kind))


def _show_relayed(entry: str) -> None:
    text, important = json.loads(entry)
    log(text, important=important)


def _costs_name(project: str) -> str:
    """Return the name of a project's costs file, without any version in the project's name."""
    return re.sub(r"[\W_]+", "-", re.sub(r"-v?\d.*", "", project)).lower()[:60] + ".tsv"
