"""Commands, throwaway venvs and sample projects for the backend's tests."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BACKEND = ROOT / "build_backend"
PACKAGES = ROOT / "tests" / "packages"
EXAMPLES = ROOT / "examples"
TOOLS = Path(sys.executable).parent
# A toolkit that the developer has fetched must not change what the tests decide.
CACHE = tempfile.TemporaryDirectory(prefix="torch-ext-build-tests-")

# Whatever the developer's shell holds of these would change what the tests decide.
_AMBIENT = re.compile(
    r"TORCH_|CUDA|SKBUILD_|CMAKE_|MAX_JOBS$|FORCE_CUDA$|VIRTUAL_ENV$|CONDA_|PYTHONPATH$|UV_PYTHON$"
)


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout + self.stderr


def environment(env: Mapping[str, str | Path] | None) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _AMBIENT.match(name)}
    variables["TORCH_EXT_BUILD_CACHE_DIR"] = CACHE.name
    return variables | {name: str(value) for name, value in (env or {}).items()}


def run(
    *command: str | Path,
    env: Mapping[str, str | Path] | None = None,
    cwd: Path = Path("/"),
    status: int | tuple[int, ...] | None = 0,
    seconds: int = 1800,
    cgroup: Path | None = None,
) -> Result:
    """Run a command and check its exit status. `status=None` accepts any failure."""
    joining = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup) if cgroup else ()
    done = subprocess.run(
        (*joining, *command),
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=seconds,
        check=False,
    )
    result = Result(done.returncode, done.stdout, done.stderr)
    accepted = status if isinstance(status, tuple) else (status,)
    expected = done.returncode != 0 if status is None else done.returncode in accepted
    assert expected, f"{command} exited with {done.returncode}:\n{result.text[-8000:]}"
    return result


def cli(
    *arguments: str | Path,
    env: Mapping[str, str | Path] | None = None,
    python: str | Path = sys.executable,
    **how: Any,
) -> Result:
    variables = {"PYTHONPATH": BACKEND, **(env or {})}
    return run(python, "-m", "torch_ext_build", *arguments, env=variables, **how)


@dataclass(frozen=True)
class Venv:
    root: Path

    @classmethod
    def create(cls, root: Path, python: str | Path = sys.executable) -> Venv:
        run(python, "-m", "venv", "--without-pip", root)
        return cls(root)

    @property
    def python(self) -> Path:
        return self.root / "bin" / "python"

    @property
    def site(self) -> Path:
        return next(self.root.glob("lib/python*/site-packages"))

    @property
    def setting(self) -> str:
        return f"-Ctorch.python={self.python}"

    def see(self, folder: Path) -> Venv:
        """Make another folder's packages importable, and leave that folder untouched."""
        with (self.site / "borrowed.pth").open("a", encoding="utf-8") as file:
            file.write(f"{folder}\n")
        return self

    def pip(self, *arguments: str | Path, **how: Any) -> Result:
        return run(self.python, "-m", "pip", *arguments, **how)

    def execute(self, code: str, **how: Any) -> Result:
        return run(self.python, "-c", code, **how)

    def stamp(self, package: str) -> Any:
        return json.loads((self.site / package / "_torch_stamp.json").read_bytes())


def copy_project(source: Path, destination: Path, *requires: str) -> Path:
    """Copy a sample, adding build requirements: samples cannot know where the backend is."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    if requires:
        listed = "".join(f"{json.dumps(requirement)}, " for requirement in requires)
        edit(destination / "pyproject.toml", "\nrequires = [", f"\nrequires = [{listed}")
    return destination


def edit(path: Path, old: str, new: str) -> None:
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n{text}\n")


def unpack(wheel: Path, folder: Path) -> Path:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def runpath_of(binary: Path) -> list[str]:
    """Read with binutils, so that the backend's own ELF reader is not its own judge."""
    found = re.findall(r"Library r(?:un)?path: \[(.*)\]", run("readelf", "-d", binary).stdout)
    return [entry for text in found for entry in text.split(":")]
