"""`torch-ext-build check`: audits wheels, shared objects, folders or a whole environment."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from ..builder.request import Request
from ..install.sources.source import ARCHIVES
from ..probe.gpus import visible_gpus
from ..probe.torch import read_torch
from ..spec.archs import merge, named_archs
from ..wheel.audit.findings import FIXED_BY_REBUILD, Finding, Verdict
from ..wheel.audit.inspector import Inspector

EXIT_DOES_NOT_FIT = 1


def run(arguments: argparse.Namespace) -> int:
    request = Request.from_command(arguments.config, Path.cwd())
    if not (arguments.paths or arguments.installed):
        raise BuildError("nothing to check. Name wheels or .so files, or pass --installed.")
    fits = check(request, arguments.paths, installed=arguments.installed, as_json=arguments.json)
    return 0 if fits else EXIT_DOES_NOT_FIT


def check(request: Request, paths: Sequence[Path], *, installed: bool, as_json: bool) -> bool:
    """Print the result, and return whether everything fits."""
    target, root = request.locator.locate_torch()
    torch = read_torch(root)
    named = named_archs(request.settings.archs.value) if request.settings.archs else []
    visible = visible_gpus(request.environ)[0] if torch.cuda else ()
    inspector = Inspector(target.interpreter, torch, merge(a.plain for a in (*named, *visible)))
    verdicts = [verdict for path in paths for verdict in _check_path(inspector, path)]
    of_environment = inspector.installed() if installed else []
    verdicts += of_environment
    failures = sum(not verdict.fits for verdict in verdicts)
    if as_json:
        report = {
            "ok": not failures,
            "python": str(target.interpreter.executable),
            "torch": {name: getattr(torch, name) for name in ("version", "cxx11_abi", "cuda")},
            "binaries": [
                {"ok": v.fits, **vars(v), "findings": [f.as_json() for f in v.findings]}
                for v in verdicts
            ],
        }
        print(json.dumps(report, indent=2))
        return not failures
    for verdict in verdicts:
        print(verdict.describe())
    fitting = len(verdicts) - failures
    count = f"{fitting} of {len(verdicts)} binaries fit" if verdicts else "no binary here uses"
    print(f"{count} torch {torch.version} ({target.interpreter.executable})")
    if any(f.fatal and f.cause in FIXED_BY_REBUILD for v in of_environment for f in v.findings):
        python = shlex.quote(f"torch.python={target.interpreter.executable}")
        print(f"To rebuild what does not fit, run: torch-ext-build repair -C {python}")
    return not failures


def _check_path(inspector: Inspector, path: Path) -> list[Verdict]:
    if path.is_dir():
        verdicts = [replace(v, name=str(path / v.name)) for v in inspector.folder(path)]
        wheels = sorted(path.rglob("*.whl"))
        return [*verdicts, *(v for wheel in wheels for v in _check_path(inspector, wheel))]
    if not path.is_file():
        raise BuildError(f"{path} does not exist. Name a wheel, a .so file or a folder.")
    if path.suffix.lower() == ".whl":
        return [replace(v, name=f"{path}: {v.name}") for v in inspector.wheel(path)]
    if path.name.endswith(ARCHIVES):
        build = shlex.join(["torch-ext-build", "wheel", str(path)])
        cure = f"If it is an sdist, check the wheel that this builds: {build}"
        return [Verdict(str(path), (Finding("unreadable", f"an archive, but no wheel. {cure}"),))]
    return inspector.file(path)
