"""Runs a project's own backend in a child process, with a lock, the launcher and the plan."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._util.environ import prepend
from .._util.errors import BuildError
from .._util.files import locked, scratch_folder
from .._util.log import log
from .._util.process import follow
from ..launcher import journal
from ..launcher.costs import COSTS_VARIABLE
from ..launcher.main import SOURCE_VARIABLE
from ..probe.isolation import is_build_environment
from ..spec.plan import Plan
from ..toolkit.cache import cache_folder, program_folder
from .cmake_caches import fresh_cmake_caches
from .diagnosis import diagnose
from .launcher import install_launcher
from .output import BuildOutput
from .request import Request
from .variables import plan_variables

BUILD_SECONDS = 24 * 3600  # flash-attention takes hours on a small machine
# CMake reads these only when it first configures a folder.
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


@dataclass
class Session:
    """The environment, scratch folder and journal for running one project's backend."""

    root: Path
    scratch: Path
    plan: Plan | None = None
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    build_key: str = ""  # changes whenever objects from an earlier build must not be reused
    lock: tuple[int, ...] = ()
    outputs: tuple[Path, ...] = ()
    is_hook: bool = False
    _notices_shown: int = 0

    def __post_init__(self) -> None:
        (self.scratch / "journal").touch()
        (self.scratch / "tmp").mkdir()

    def entries(self, kind: str) -> list[str]:
        """Return the journal's entries of one kind, from the launcher and from setup.py."""
        return journal.read(self.scratch / "journal", kind)

    def run(
        self,
        cmd: Sequence[str | Path],
        cwd: str | None = None,
        extra_environ: Mapping[str, str] | None = None,
    ) -> None:
        """Run the project's backend, and raise its first error. A runner for pyproject_hooks."""
        output = BuildOutput(self.root)

        def on_output(lines: list[str]) -> None:
            output.follow(lines)
            notices = self.entries("notice")
            for notice in notices[self._notices_shown :]:
                log(notice)
            self._notices_shown = len(notices)

        environ = {
            **self.environ,
            **(extra_environ or {}),
            journal.JOURNAL_VARIABLE: str(self.scratch / "journal"),
            "TMPDIR": str(self.scratch / "tmp"),  # so that a stopped compiler's files go too
        }
        status = follow(
            cmd,
            on_output,
            env=environ,
            seconds=BUILD_SECONDS,
            cwd=cwd or self.root,
            pass_fds=self.lock,
            stop_with_parent=self.is_hook,
        )
        if status and output.own_error:
            raise BuildError(output.own_error)
        if status:
            error = f"Killed by signal {-status}" if status < 0 else output.first_error
            raise diagnose(error, self.root, self.plan, [self.scratch.parent, *self.outputs])

    def call_hook(self, backend: str, hook: str, *arguments: object) -> Any:
        """Call one hook of `backend` in a child process, and return its result."""
        result = self.scratch / "result.json"
        script = Path(__file__).with_name("call_hook.py")
        self.run([sys.executable, script, backend, hook, json.dumps(arguments), result])
        return json.loads(result.read_bytes())


@contextlib.contextmanager
def open_session(
    request: Request,
    plan: Plan | None,
    *,
    compiling: bool = False,
    editable: bool = False,
    own_cmake: bool = False,
    writes_in_project: bool = True,
    scripts: Path | None = None,
) -> Iterator[Session]:
    """Lock the project, install the launcher, and yield a session that follows the plan.

    With no plan, as for an sdist without torch, the environment stays as it is. `compiling` is
    false if only metadata or an sdist is made. `own_cmake` marks a project on our CMake backend.
    `scripts` is the bin folder of a build environment other than this process's. On success, what
    the build has read is added to `request.reads`.
    """
    root = request.project.root.resolve()
    with contextlib.ExitStack() as stack:
        session = Session(root, stack.enter_context(scratch_folder()), plan)
        session.is_hook = not request.any_python
        # A build inside a build of the same folder is under that one's lock.
        if writes_in_project and os.environ.get(SOURCE_VARIABLE) != str(root):
            session.lock = stack.enter_context(locked(root, BUILD_SECONDS))
        environ = session.environ
        if scripts:
            environ["PATH"] = prepend(scripts, environ.get("PATH"))
        if plan:
            home = program_folder(cache_folder(request.settings))
            launcher = install_launcher(plan, home, editable=editable, own_cmake=own_cmake)
            environ |= plan_variables(plan, root, environ, compiling=compiling)
            environ |= {**launcher.variables(environ), SOURCE_VARIABLE: str(root)}
            environ[COSTS_VARIABLE] = str(home / "costs" / _costs_name(request.project.name))
            if compiling and not (own_cmake or editable):
                tools = filter(is_build_environment, environ["PATH"].split(os.pathsep))
                temporary = [session.scratch, *request.temporary_folders, *map(Path, tools)]
                stack.enter_context(fresh_cmake_caches(root, launcher.folder, temporary))
            flags = [environ.get(name) for name in _FLAG_VARIABLES]
            session.build_key = launcher.build_key(plan, flags)
        yield session
        reads = request.reads
        for kind, found in (
            ("variable", reads.variables),
            ("file", reads.files),
            ("folder", reads.folders),
        ):
            found.update(session.entries(kind))
            for text in found:  # pass it on, if we are a hook that our own command has called
                journal.record(kind, text)


def _costs_name(project: str) -> str:
    """Return the name of a project's costs file, without any version in the project's name."""
    return re.sub(r"[\W_]+", "-", re.sub(r"-v?\d.*", "", project)).lower()[:60] + ".tsv"
