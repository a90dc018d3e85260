"""Prepares a build for its workers, and says afterwards how they differed from this machine."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import re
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
from ..spec.environment import is_of_tools, may_be_secret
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
    # A new folder tells the project's folder from a worker's own copy at the same path.
    with contextlib.ExitStack() as stack:
        mark = root
        with contextlib.suppress(OSError):
            mark = stack.enter_context(scratch_folder(root))
        needed[mark] = "the project", tmpdir if temporary in root.parents else share
        seen = _seen_by_worker(prefix, list(needed), spec.environ, scratch)
    if problems := [
        f"{what}, {root if path == mark else path}. {cure}."
        for path, (what, cure) in needed.items()
        if path not in seen and (path == scratch or scratch.parent not in path.parents)
    ]:
        raise BuildError("\n  ".join(["the workers cannot see:", *problems]))
    shared = [root, scratch, plan.torch.root / "include", launcher.folder]
    secrets = [name for name, value in spec.environ.items() if may_be_secret(name, value)]
    secrets = [name for name in secrets if not (is_of_tools(name) or name.startswith("_TORCH"))]
    given = {"prefix": prefix, "shared": list(map(str, shared)), "secrets": secrets}
    return {WORKERS_VARIABLE: json.dumps(given)}


def _seen_by_worker(
    prefix: list[str], paths: list[Path], environ: Mapping[str, str], scratch: Path
) -> list[Path]:
    """Return the paths that exist on a worker. Raises if the prefix does not run a command once."""
    typed, environ = shlex.join(prefix), prefix_environ(dict(environ))
    if not shutil.which(prefix[0], path=environ.get("PATH")):
        raise BuildError(f"{prefix[0]}, of the `workers` setting, was not found. Put it on PATH.")
    log(f"asking for a worker with {prefix[0]}", important=True)
    # A script, as a prefix such as ssh hands its words to a shell.
    tests = (f"test -e {shlex.quote(str(p))} && echo seen-{n}" for n, p in enumerate(paths))
    (script := scratch / "check-worker").write_bytes(
        os.fsencode("\n".join([*tests, "echo seen-all cpu=$(uname -m)"]))
    )
    lines: list[str] = []
    follow([*prefix, "/bin/sh", script], lines.extend, env=environ, seconds=_QUEUE_SECONDS)
    seen = re.findall(r"seen-(\w+)", said := "; ".join(filter(None, map(str.strip, lines))))
    if not seen and script.name in said:
        return [path for path in paths if path != scratch]
    if not seen:
        raise BuildError(
            f"`{typed}` does not run a command and pass on its output "
            f"({said[-300:] or 'no output'}). Correct the `workers` setting."
        )
    if (copies := seen.count("all")) > 1:
        raise BuildError(f"`{typed}` runs each command {copies} times. Add --ntasks=1 to it.")
    if others := set(re.findall(r"seen-all cpu=(\w+)", said)) - {platform.machine()}:
        raise BuildError(
            f"the workers are {others.pop()}, and this is {platform.machine()}. Start the build on "
            "a machine of their kind, or name other workers."
        )
    return [path for n, path in enumerate(paths) if str(n) in seen]


def warn_of_other_files(entries: Iterable[str]) -> None:
    """Name the first file that a worker has compiled with, and that is not the same here."""
    ours = functools.cache(digest_of_file)
    for digest, host, path in (entry.split(" ", 2) for entry in entries):
        if digest != ours(path):
            warn(f"{path} is another file on {host}, so the wheel may differ from one built here")
            return
