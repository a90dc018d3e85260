"""Prepares a build for its workers, and says afterwards how they differed from this machine."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from .._util.cache import require_persistent_cache
from .._util.errors import BuildError
from .._util.files import scratch_folder
from .._util.log import log, warn
from .._util.process import follow
from ..launcher import WORKERS_VARIABLE
from ..launcher.workers import digest_of_file, prefix_environ
from ..probe.isolation import is_build_environment
from ..spec.build_spec import BuildSpec
from ..spec.plan import Plan
from ..spec.settings import Settings
from .launcher import Launcher

_QUEUE_SECONDS = 3600


def build_folder(settings: Settings) -> AbstractContextManager[Path]:
    """Return a temporary folder to build in. With workers it is in the cache, which they share."""
    if not settings.worker_prefix:
        return scratch_folder()
    parent = require_persistent_cache(settings.cache_root, "what the workers share") / "builds"
    parent.mkdir(exist_ok=True)
    return scratch_folder(parent, hidden=False)


def worker_variables(
    spec: BuildSpec, plan: Plan, launcher: Launcher, scratch: Path
) -> dict[str, str]:
    """Check that a worker sees all that the compiles need, and return the launcher's variables."""
    prefix, root = spec.settings.worker_prefix, spec.project.root
    compilers, cuda = plan.compilers, plan.cuda
    temporary = Path(tempfile.gettempdir()).resolve()
    share = "Move it to a shared file system"
    tmpdir = "Set TMPDIR to a folder on a shared file system"
    install = "Install it there too, or name one on a shared file system"
    needed = {
        scratch: ("the cache", "Name a shared folder in -C torch.cache-dir"),
        plan.torch.root: ("torch", share),
        launcher.python: ("Python", share),
        **{
            Path(entry): ("the build's own venv", tmpdir)
            for entry in filter(is_build_environment, spec.environ["PATH"].split(os.pathsep))
            if os.path.isdir(entry)
        },
        **{Path(w[0]): ("a compiler", install) for w in (compilers.cc, compilers.cxx) if w},
        **({cuda.toolkit.root: ("the toolkit", install)} if cuda else {}),
        **({cuda.toolkit.host_compiler: ("a compiler", install)} if cuda else {}),
        **({Path(compilers.cache): ("the compiler cache", install)} if compilers.cache else {}),
    }
    # A new file tells the project's folder from a worker's own copy at the same path.
    with contextlib.ExitStack() as stack:
        mark = root
        with contextlib.suppress(OSError):
            mark = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=".", dir=root)).name)
        needed[mark] = "the project", tmpdir if temporary in root.parents else share
        seen = _seen_by_worker(prefix, needed, spec.environ)
    if problems := [
        f"{what}, {root if path == mark else path}. {cure}."
        for path, (what, cure) in needed.items()
        if str(path) not in seen and (path == scratch or scratch.parent not in path.parents)
    ]:
        raise BuildError("\n  ".join(["the workers cannot see:", *problems]))
    shared = [root, scratch, plan.torch.root / "include", *launcher.needs]
    return {WORKERS_VARIABLE: json.dumps({"prefix": prefix, "shared": list(map(str, shared))})}


def _seen_by_worker(
    prefix: list[str], paths: Iterable[Path], environ: Mapping[str, str]
) -> list[str]:
    """Return the paths that exist on a worker. Raises if the prefix does not run a command once."""
    typed, environ = shlex.join(prefix), prefix_environ(dict(environ))
    if not shutil.which(prefix[0], path=environ.get("PATH")):
        raise BuildError(f"{prefix[0]}, of the `workers` setting, was not found. Put it on PATH.")
    log(f"asking for a worker: {typed}", important=True)
    lines: list[str] = []
    command: list[str | Path] = [*prefix, "ls", "-d", "/", *paths]
    follow(
        command, lines.extend, env={**environ, "QUOTING_STYLE": "literal"}, seconds=_QUEUE_SECONDS
    )
    if not (copies := lines.count("/")):
        said = "; ".join(list(filter(None, lines))[-3:]) or "no output"
        raise BuildError(
            f"`{typed}` does not run a command and pass on its output ({said}). "
            "Correct the `workers` setting."
        )
    if copies > 1:
        raise BuildError(f"`{typed}` runs each command {copies} times. Add --ntasks=1 to it.")
    return lines


def warn_of_other_files(entries: Iterable[str]) -> None:
    """Name the first file that a worker has compiled with, and that is not the same here."""
    for digest, host, path in (entry.split(" ", 2) for entry in entries):
        if digest != digest_of_file(path):
            warn(f"{path} is another file on {host}, so the wheel may differ from one built here")
            return
