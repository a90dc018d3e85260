"""Runs pip to resolve, download and install. We supply each source's metadata."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..._util.cache import user_cache_dir
from ..._util.errors import BuildError
from ..._util.log import log_output
from ..._util.process import follow
from ..._util.run import run
from ...probe.installers.pip_config import install_defaults
from ...probe.tools import require_pip
from ...spec.facts import Interpreter
from ...spec.manylinux import OVERRIDE_MODULE
from ..sources.indexes import Routes
from ..sources.overrides import Overrides
from ..sources.package import BARE_URL_FOLDER
from ..sources.requirements_file import read_file
from ..sources.scripts import override
from ..sources.source import Source
from ..sources.wanted import Wanted
from ..workspace import Workspace
from .candidate import Candidate
from .pip_errors import Limit, PipOutput
from .scripts.describe_backend import REPLY_FILE, REQUEST_FILE

_SECONDS = 6 * 3600  # it waits for our answers, and some backends answer only by building
_SCRIPTS = Path(__file__).with_name("scripts")
_BACKEND = "_torch_ext_build_describe"
_VARIABLES = {
    "PIP_NO_INPUT": "1",
    "PIP_QUIET": "0",
    "PIP_PROGRESS_BAR": "off",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "GIT_TERMINAL_PROMPT": "0",
    # We read pip's output.
    "TERM": "dumb",
    "PYTHONIOENCODING": "utf-8",
    # We do the builds. pip ignores an empty value, and takes a space for an empty list.
    "PIP_BUILD_CONSTRAINT": " ",
    "PIP_CHECK_BUILD_DEPENDENCIES": "0",
}
_ASKING_OPTIONS = (
    "--upgrade",
    "--force",
    "--ignore-installed",
    "--requirement",
    "--editable",
    "--group",
)
# Gets a source's folder, the top of what was fetched, its line's config settings, and the
# source that pip is working on.
Describe = Callable[[Path, Path | None, dict[str, Any], Source | None], str]


class Pip:
    """pip, run for an empty venv that has only the metadata of the packages that may stay.

    A .pth file there replaces every build backend with `describe_backend.py`.
    """

    def __init__(self, workspace: Workspace) -> None:
        require_pip()
        self._workspace, self._venv = workspace, workspace.scratch / "resolver"
        self._site = make_venv(workspace.python, self._venv)
        self._downloads = self._venv / "tmp"
        self._downloads.mkdir()
        shutil.copyfile(_SCRIPTS / "describe_backend.py", self._site / f"{_BACKEND}.py")
        (self._site / "describe.pth").write_text(
            f"import {_BACKEND}; {_BACKEND}.stand_in()\n", encoding="ascii"
        )
        if workspace.sysroot:
            (self._site / "_manylinux.py").write_text(OVERRIDE_MODULE, encoding="ascii")
        (self._venv / "pip.conf").symlink_to(workspace.python.executable.parents[1] / "pip.conf")
        for name in {"torch", *(workspace.protected.keys() - workspace.installed.keys())}:
            write_placeholder(self._site, name, workspace.protected[name])
        if torch := workspace.installed.get("torch"):  # what its extras need is not there yet
            lines = re.findall(
                r"(?m)^(?:Provides-Extra:|Requires-Dist:.*extra ==).*\n", torch.text("METADATA")
            )
            with next(self._site.glob("torch-*/METADATA")).open("a", encoding="utf-8") as file:
                file.writelines(lines)
        self._defaults = install_defaults(workspace.environ, self._venv)
        self._share_downloads()

    def _share_downloads(self) -> None:
        """Share pip's HTTP cache, but not its built wheels, which may be for another torch."""
        (self._venv / "cache").mkdir()
        defaults = self._defaults
        cache = Path(
            os.path.expanduser(defaults.get("--cache-dir", user_cache_dir() / "pip"))
        ).absolute()
        for name in () if "--no-cache-dir" in defaults else ("http", "http-v2"):
            with contextlib.suppress(OSError):
                (cache / name).mkdir(parents=True, exist_ok=True)
                (self._venv / "cache" / name).symlink_to(cache / name)

    def resolve(
        self,
        sources: Sequence[Source],
        constraints: Iterable[str],
        limits: Mapping[str, Limit],
        options: Sequence[str],
        visible: Collection[str],
        describe: Describe,
    ) -> list[Candidate]:
        """Return what pip would install, given the `visible` distributions. Raises ResolveError.

        `limits` maps further constraints to their explanations in an error. `describe` is called
        for the metadata of each source that pip fetches, while pip waits.
        """
        for link in filter(Path.is_symlink, self._site.iterdir()):
            link.unlink()
        for info in (self._workspace.installed[name].info for name in visible if name != "torch"):
            (self._site / info.name).symlink_to(info)
        files = self._defaults.get("--constraint", "").replace(os.devnull, "").strip()
        report, output = self._venv / "report.json", PipOutput(sources, limits, files)

        def reply() -> None:
            if not (request := self._venv / REQUEST_FILE).exists():
                return
            asked = json.loads(request.read_bytes())
            request.unlink()
            folder = Path(asked["folder"])
            metadata = ""
            with output.describing():
                metadata = describe(folder, self._top_of(folder), asked["config"], output.current)
                output.note_described(metadata)
            (self._venv / f"{REPLY_FILE}.new").write_text(metadata, encoding="utf-8")
            (self._venv / f"{REPLY_FILE}.new").replace(self._venv / REPLY_FILE)

        arguments = [
            *("install", "--dry-run", "--no-clean", "--no-build-isolation", "--use-pep517"),
            *("--report", str(report), *options),
            *(source.line for source in sources if not source.fits_in_file),
            *("-r", self._file("requirements.txt", (s.line * s.fits_in_file for s in sources))),
            *("-c", self._file("constraints.txt", [*constraints, *limits])),
        ]
        if self._run_in_venv(arguments, output, reply):
            raise output.error()
        return list(map(Candidate.from_report, json.loads(report.read_bytes())["install"]))

    def download(self, lines: Sequence[str]) -> list[Path]:
        """Fetch the published wheels that these lines of a requirements file name."""
        folder, output = tempfile.mkdtemp(dir=self._downloads), PipOutput([], {})
        options = ["--no-deps", "--only-binary=:all:", "--dest", folder]
        if self._run_in_venv(["download", *options, "-r", self._file("wheels.txt", lines)], output):
            raise output.error()
        return list(Path(folder).glob("*.whl"))

    def install(self, folder: Path, versions: Mapping[str, str], *, dry_run: bool = False) -> None:
        """Install wheels from a folder, by name, so that pip keeps our direct_url.json."""
        python, output = self._workspace.python, PipOutput([], {})
        for option in self._defaults.keys() & {"--target", "--prefix", "--root"}:
            raise BuildError(
                f"pip is set to install elsewhere ({option}={self._defaults[option]}). Unset that "
                "in its configuration or variables, or make wheels with `torch-ext-build wheel`."
            )
        variables = {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": folder.as_uri(),
            "PIP_CONSTRAINT": os.devnull,
            "PIP_REQUIRE_HASHES": "0",
            "PIP_NO_BINARY": ":none:",
        }
        wanted = self._file("install.txt", (f"{n}=={v}" for n, v in versions.items()))
        arguments = ["install", "--no-deps", "--force-reinstall", "-r", wanted]
        arguments += ["--no-warn-script-location", *(["--dry-run"] if dry_run else [])]
        command = [sys.executable, "-m", "pip", "--python", str(python.executable), *arguments]
        if self._run(command, variables, output):
            raise BuildError(f"pip cannot install into {python.executable}: {output.error()}")

    def _top_of(self, folder: Path) -> Path | None:
        """Return the folder into which pip has unpacked or cloned a source, if it has."""
        if not folder.is_relative_to(self._downloads):
            return None
        parts = folder.relative_to(self._downloads).parts
        return self._downloads.joinpath(*parts[: 1 if parts[0].startswith(BARE_URL_FOLDER) else 2])

    def _file(self, name: str, lines: Iterable[str]) -> str:
        text = "".join(f"{line}\n" for line in lines)
        (self._venv / name).write_text(text, encoding="utf-8-sig")  # else pip assumes the locale's
        return str(self._venv / name)

    def _run_in_venv(
        self,
        arguments: list[str],
        output: PipOutput,
        poll: Callable[[], None] | None = None,
    ) -> int:
        cache = ["--cache-dir", str(self._venv / "cache")]
        variables = {"PYTHONPATH": "", "PIP_USER": "0", "TMPDIR": str(self._downloads)}
        command = pip_command(self._venv, self._workspace.routes, self._workspace.overrides)
        return self._run([*command, *arguments, *cache], variables, output, poll)

    def _run(
        self,
        command: list[str],
        variables: Mapping[str, str],
        output: PipOutput,
        poll: Callable[[], None] | None = None,
    ) -> int:
        def on_output(lines: list[str]) -> None:
            log_output(lines)
            output.follow(lines)
            if poll:
                poll()

        environ = {**self._workspace.environ, **_VARIABLES, **variables}
        return follow(command, on_output, env=environ, seconds=_SECONDS, interval=0.02)


def pip_command(venv: Path, routes: Routes, overrides: Overrides) -> list[str]:
    """Return the command that runs our pip for a scratch venv, under these routes and overrides."""
    rules = {
        "pip": str(Path(importlib.import_module("pip").__path__[0]).parent),
        "routes": asdict(routes),
        "overrides": overrides.rules,
        "override_script": override.__file__,
    }
    (venv / "rules.json").write_text(json.dumps(rules), encoding="utf-8")
    return list(map(str, (venv / "bin/python", _SCRIPTS / "run_pip.py", venv / "rules.json")))


def without_pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which pip has its defaults, and sees only its venv's packages."""
    kept = {name: value for name, value in environ.items() if not name.startswith("PIP_")}
    return {**kept, **_VARIABLES, "PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": ""}


def configured_constraints(workspace: Workspace) -> list[str] | None:
    """Return the constraints in pip's own settings, or None if those may ask for more than that."""
    defaults = install_defaults(workspace.environ, workspace.python.executable.parents[1])
    if any(option.startswith(_ASKING_OPTIONS) for option in defaults):
        return None
    wanted = Wanted()
    try:
        for name in defaults.get("--constraint", "").replace(os.devnull, "").split():
            read_file(wanted, name, constraints=True)
    except BuildError:
        return None
    return None if wanted.sources else wanted.constraints


def make_venv(python: Interpreter, folder: Path) -> Path:
    """Make an empty venv, and return its site-packages."""
    result = run([python.executable, "-m", "venv", "--without-pip", folder])
    if not result.ok:
        raise BuildError(f"cannot make a venv in {folder}: {result.error_summary}")
    return next(folder.glob("lib/*/site-packages"))


def write_placeholder(site: Path, name: str, version: str) -> Path:
    """Write a dist-info with no files, so that no installer fetches that package. Return it."""
    record = site / f"{name}-{version}.dist-info"
    record.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    (record / "METADATA").write_text(metadata, encoding="utf-8")
    (record / "RECORD").write_text(f"{record.name}/METADATA,,\n{record.name}/RECORD,,\n")
    return record
