"""Makes torch's JIT builds under `run` safe against concurrent ranks, kills and other torches."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..._util.lock import locked
from .options import STARTUP_VARIABLE, Options, RunOptions
from .torch_patches import CudaIsOffError, follow_plan

_FETCH_SECONDS = 2 * 3600
_KEY_FILE = ".torch-ext-build.key"  # what the folder was built for; absent while it is being built


def follow_plan_at_run_time(helpers: Any, options: Options) -> None:
    """Patch torch.utils.cpp_extension, if it belongs to the planned torch."""
    own = Path(helpers.__file__).parents[1]
    planned = Path(options["torch_parent"], "torch")
    if own.resolve() != planned.resolve():
        print(
            f"torch-ext-build: warning: the plan is for the torch in {planned}, and this process "
            f"has the one in {own}. Pass -C torch.python={sys.executable}",
            file=sys.stderr,
        )
        return
    loader = _Loader(helpers, options)
    follow_plan(helpers, options)
    helpers.load, helpers.load_inline = loader.wrap(helpers.load), loader.wrap(helpers.load_inline)
    helpers.subprocess = SimpleNamespace(**{**vars(subprocess), "run": loader.run_holding_lock})


class _Loader:
    """Wraps torch's `load` and `load_inline` with a build folder per plan, and a lock on it."""

    def __init__(self, helpers: Any, options: Options) -> None:
        self._helpers, self._options = helpers, options
        self._held = threading.local()
        self._variables: dict[str, str] = {}  # of the plan with a toolkit that was fetched later

    @property
    def _run(self) -> RunOptions:
        return self._options["run"]

    def wrap(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_safely(*args: Any, **named: Any) -> Any:
            given = inspect.signature(load).bind(*args, **named).arguments
            if _needs_cuda(given) and not self._options["is_rocm"]:
                self._require_toolkit(given["name"])
            if not given.get("build_directory"):
                name = os.path.join(self._run["key"], given["name"])
                given["build_directory"] = self._helpers._get_build_directory(name, False)
            with self._locked_folder(Path(given["build_directory"])):
                return load(**given)

        return load_safely

    def run_holding_lock(self, *args: Any, **named: Any) -> Any:
        """Run ninja with the lock's descriptor, as it goes on writing if we are killed."""
        named["env"] = {**(named.get("env") or os.environ), **self._variables}
        return subprocess.run(*args, **{"pass_fds": getattr(self._held, "lock", ()), **named})

    @contextlib.contextmanager
    def _locked_folder(self, folder: Path) -> Iterator[None]:
        """Lock a build folder. Force a full rebuild after a kill or a change of plan."""
        key, marker = self._run["key"], folder / _KEY_FILE
        with locked(folder, _announce) as lock:
            if not (marker.is_file() and marker.read_text(encoding="ascii") == key):
                (folder / ".ninja_log").unlink(missing_ok=True)
            if lock:  # torch would wait for ever for the lock file of a killed process
                (folder / "lock").unlink(missing_ok=True)
                marker.unlink(missing_ok=True)
            self._held.lock = lock
            try:
                yield
            finally:
                self._held.lock = ()
                marker.write_text(key, encoding="ascii")

    def _require_toolkit(self, name: str) -> None:
        if not self._options["view"] and self._run["fetch_command"]:
            with locked(self._run["cache"], _announce):  # one rank fetches, and the others find it
                self._options, self._variables = _replan_with_toolkit(self._run)
            follow_plan(self._helpers, self._options)
        if not self._options["view"]:
            raise CudaIsOffError(f"{name} needs CUDA, but {self._options['why_no_cuda']}.")


def _announce(text: str) -> None:
    print(f"torch-ext-build: {text}", file=sys.stderr)


def _needs_cuda(given: dict[str, Any]) -> bool:
    if given.get("with_cuda") is not None:
        return bool(given["with_cuda"])
    sources = given.get("sources", ())
    files = [sources] if isinstance(sources, str) else sources
    return bool(given.get("cuda_sources")) or any(str(f).endswith((".cu", ".cuh")) for f in files)


def _replan_with_toolkit(run: RunOptions) -> tuple[Options, dict[str, str]]:
    """Fetch a toolkit, and return the new plan's options and variables.

    It runs `env` under a second `torch-ext-build run`, and reads the variables from its output.
    """
    done = subprocess.run(
        [*(run["fetch_command"] or ()), "env", "-0"],
        cwd=run["folder"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        timeout=_FETCH_SECONDS,
        check=False,
    )
    if done.returncode:
        raise CudaIsOffError("no CUDA toolkit could be fetched: torch-ext-build says why above.")
    after = dict(entry.split("=", 1) for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    options: Options = json.loads(after[STARTUP_VARIABLE])
    return options, {name: after[name] for name in options["run"]["replaced"]}
