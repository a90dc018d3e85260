"""The trial load: each module is loaded once, in a child of the target's Python."""

from __future__ import annotations

import importlib.metadata
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from ..._util.errors import BuildError
from ..._util.files import scratch_folder
from ..._util.log import warn
from ..._util.run import started
from ...elf.symbols import demangle
from ...launcher.memory import GIB
from ...probe.interpreter import report_in
from ...probe.resources import measure_resources
from ...spec.facts import Interpreter
from ...spec.known_errors import cure_for
from ...spec.plan import Plan
from ...spec.pyproject import marker_holds
from .findings import Finding
from .providers import system_package_with

_SCRIPT = Path(__file__).with_name("trial_load.py")
_SECONDS_FOR_TORCH = 300  # a first import from a network file system can take minutes
_SECONDS_FOR_BINARY = 120
_MISSING_LIBRARY = r"(\S+): cannot open shared object file"
_NEEDS_GPU = r"libcuda\.so|libnvidia-ml\.so|NVIDIA driver|CUDA driver|CUDA error|No \w+ GPUs"
_AMPLE_MEMORY = 8 * GIB
# A process with torch in it. It takes one job of trial_load.py, and returns the report.
Loader = Callable[[Mapping[str, Any]], dict[str, Any]]


def early_loader(python: Interpreter) -> AbstractContextManager[Loader | None]:
    """Import torch for the trial load beside a build, if a core and memory can be spared."""
    resources = measure_resources()
    has_room = resources.cores > 1 and resources.memory >= _AMPLE_MEMORY
    return _loader(python) if has_room else nullcontext()


@contextmanager
def _loader(python: Interpreter) -> Iterator[Loader]:
    with (
        scratch_folder() as scratch,
        started([python.executable, _SCRIPT], {**python.environ, "TMPDIR": str(scratch)}) as finish,
    ):

        def load(job: Mapping[str, Any]) -> dict[str, Any]:
            seconds = _SECONDS_FOR_TORCH + 2 * _SECONDS_FOR_BINARY * len(job["binaries"])
            try:
                return report_in(finish(json.dumps(job).encode(), seconds))
            except BuildError as error:
                return {"skipped": f"the target's Python failed ({error})"}

        yield load


def load_findings(
    root: Path,
    binaries: Mapping[str, str | None],
    packages: Sequence[str],
    requirements: Iterable[str],
    plan: Plan,
    early: Loader | None,
) -> dict[str, Finding]:
    """Load the binaries under `root` in the target's Python, and return the failures by name.

    `binaries` maps each file to its module name, or to None for a plain library.
    """
    python = plan.target.interpreter
    stub = plan.cuda.view / "lib64/stubs/libcuda.so" if plan.cuda else None
    job = {
        "root": str(root),
        "binaries": binaries,
        "packages": packages,
        "driver_stub": str(stub) if stub and stub.exists() else None,
        "seconds": _SECONDS_FOR_BINARY,
    }
    report = early(job) if early else {}
    # Only a new process can refuse a wheel: an early one may miss what the build has made.
    if report != {"failures": {}}:
        with _loader(python) as load:
            report = load(job)
    if "skipped" in report:
        warn(f"no module was loaded as a test, because {report['skipped']}")
        return {}
    absent, failures = not_installed(requirements, python), report["failures"]
    # A module that imports a broken one fails too, and says nothing new.
    causes = {name: text for name, text in failures.items() if "cannot import name" not in text}
    findings = {}
    for name, failure in (causes or failures).items():
        text = failure.replace(f"{root}/{name}: ", "").replace(f"{root}/", "")
        in_other_package = (
            "/" in name and not (root / name.partition("/")[0] / "__init__.py").exists()
        )
        findings[name] = _finding(text, absent, plan, in_other_package=in_other_package)
    return findings


def _finding(failure: str, absent: Sequence[str], plan: Plan, *, in_other_package: bool) -> Finding:
    """Turn a load error into a finding, which is a warning if a GPU or a dependency is missing.

    `in_other_package` marks a binary inside another distribution's package, which may supply its
    symbols.
    """
    text = re.sub(r"\b_Z\w+", lambda symbol: demangle(symbol[0]), failure).rstrip(".")
    if re.search(_NEEDS_GPU, failure) and not (plan.cuda and plan.cuda.gpus):
        return Finding("load", f"it cannot be tried without a GPU: {text}.", fatal=False)
    # Installers build a package before they install what it depends on.
    lacks = f"ModuleNotFoundError|{_MISSING_LIBRARY}" + "|undefined symbol" * in_other_package
    named = re.search(rf"{_MISSING_LIBRARY}|undefined symbol: (\w+)", failure)
    system = system_package_with(named[1]) if named and named[1] else None
    if absent and re.search(lacks, failure) and (not system or "(pip)" in system):
        message = f"it cannot be tried before {', '.join(absent)} is installed: {text}."
        return Finding("load", message, fatal=False)
    cure = cure_for(failure, "load")
    lacks = "".join(named.groups("")) if named else ""
    return Finding("load", f"it cannot be loaded: {text}.", remedy=cure, lacks=lacks)


def not_installed(requirements: Iterable[str], python: Interpreter) -> list[str]:
    """Return the names of the requirements, other than torch, that `python` lacks."""
    path = list(map(str, python.sys_path))
    absent = []
    for text in requirements:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        applies = marker_holds(str(requirement.marker or ""))
        found = importlib.metadata.distributions(name=requirement.name, path=path)
        if applies and requirement.name != "torch" and not list(found):
            absent.append(requirement.name)
    return absent
