"""`torch-ext-build wheel`: a small front end that gives an unmodified project our backend."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .._util.errors import BuildError, pip_install
from .._util.log import log
from .._util.run import SCRIPTS
from ..config import ConfigSettings
from ..config.pyproject import Project
from ..discover.frontend import this_process
from ..pipeline.request import Request
from ..pipeline.setup_hooks import TOOLS

_CMAKE_BACKEND = "torch_ext_build"
_SETUP_BACKEND = "torch_ext_build.setuptools"
_BACKEND_NEEDS = ("packaging>=23.2", "tomli; python_version < '3.11'")
_INSTALL_SECONDS = 3600
_BUILD_SECONDS = 24 * 3600  # flash-attention takes hours on a small machine


def build_wheel_from(source: Path, output: Path, config: ConfigSettings, *, isolated: bool) -> Path:
    with tempfile.TemporaryDirectory(prefix="torch-ext-build-") as folder:
        scratch = Path(folder)
        root = source.resolve() if source.is_dir() else _unpack(source, scratch / "source")
        request = replace(Request.load(config, root, this_process()), any_python=True)
        backend = _backend_for(request.project, source)
        target = request.locator.locate_torch()[0].interpreter.executable
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BuildError(f"cannot make the folder {output}: {error.strerror}.") from None
        config = {**config, "torch.python": str(target)}
        shutil.copytree(Path(__file__).parents[1], scratch / "backend" / _CMAKE_BACKEND)
        python = scratch / "build-env-wheel/bin/python" if isolated else target
        caller = _HookCaller(python, backend, root, scratch)
        if isolated:
            _run([target, "-m", "venv", "--without-pip", python.parent.parent], "making a venv")
            own = TOOLS if backend == _SETUP_BACKEND else ("scikit-build-core>=1.1",)
            declared = request.project.table("build-system").get("requires", [])
            first = [*_BACKEND_NEEDS, *own, *declared]
            _install(python, first, target)
            more = caller.call("get_requires_for_build_wheel", config)
            _install(python, [text for text in more if text not in first], target)
        return output / str(caller.call("build_wheel", str(output.absolute()), config))


def _unpack(sdist: Path, folder: Path) -> Path:
    if not sdist.exists():
        raise BuildError(f"{sdist} does not exist. Name a project's folder or its sdist file.")
    try:
        if zipfile.is_zipfile(sdist):
            shutil.unpack_archive(sdist, folder, "zip")
        elif not hasattr(tarfile, "data_filter"):
            raise BuildError(f"this Python cannot unpack {sdist} safely. Unpack it yourself.")
        else:
            with tarfile.open(sdist) as archive:
                archive.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise BuildError(f"{sdist} is not a readable sdist ({reason}). Fetch it again.") from None
    contents = list(folder.glob("*"))
    return contents[0] if len(contents) == 1 and contents[0].is_dir() else folder


def _backend_for(project: Project, source: Path) -> str:
    declared = project.table("build-system").get("build-backend", "")
    if declared in (_CMAKE_BACKEND, _SETUP_BACKEND):
        return str(declared)
    if (project.root / "setup.py").is_file():
        return _SETUP_BACKEND
    raise BuildError(
        f"{source} has no setup.py, and does not name {_CMAKE_BACKEND} as its build backend. "
        "Name the source folder or the sdist of a torch extension."
    )


@dataclass(frozen=True)
class _HookCaller:
    python: Path
    backend: str
    root: Path
    scratch: Path

    def call(self, hook: str, *arguments: object) -> Any:
        result = self.scratch / "result.json"
        script = [self.python, SCRIPTS / "call_hook.py", self.scratch / "backend"]
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", "")])
        command: list[str | Path] = [*script, self.backend, hook, json.dumps(arguments), result]
        _run(command, "the build", _BUILD_SECONDS, cwd=self.root, env={**os.environ, "PATH": path})
        return json.loads(result.read_bytes())


def _install(python: Path, requirements: Sequence[str], target: Path) -> None:
    wanted = [text for text in requirements if _name_of(text) not in ("torch", "torch-ext-build")]
    if not wanted:
        return
    log(f"installing for the build: {', '.join(wanted)}")
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "--python", str(python), "install"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", str(python)]
    else:
        raise BuildError(
            "an isolated build needs pip or uv. Install one, or pass --no-isolation after: "
            + pip_install(*wanted, python=target)
        )
    _run([*installer, "--quiet", *wanted], "installing them (--no-isolation needs no index)")


def _name_of(requirement: str) -> str:
    try:
        return canonicalize_name(Requirement(requirement).name)
    except InvalidRequirement:
        raise BuildError(
            f"{requirement!r} is not a valid build requirement. Correct it in pyproject.toml."
        ) from None


def _run(
    command: Sequence[str | Path], what: str, seconds: int = _INSTALL_SECONDS, **options: Any
) -> None:
    try:
        # Standard output is kept for the wheel's path.
        subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=2, timeout=seconds, check=True, **options
        )
    except subprocess.CalledProcessError:
        raise BuildError(f"{what} failed; the cause is shown above.") from None
    except subprocess.TimeoutExpired:
        raise BuildError(f"{what} did not finish within {seconds // 3600} h.") from None
