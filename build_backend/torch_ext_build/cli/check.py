"""`torch-ext-build check`: audits wheels, shared objects, folders or a whole environment."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from .._util.errors import BuildError
from ..audit.checks import Auditor, Verdict
from ..binary.files import folder_binaries, installed_binaries, wheel_binaries
from ..discover.torch import read_torch
from ..pipeline.request import Request


def check(request: Request, paths: Sequence[Path], *, installed: bool, as_json: bool) -> bool:
    """Print the result, and return whether everything fits."""
    target, root = request.locator.locate_torch()
    torch = read_torch(root)
    auditor = Auditor(torch)
    verdicts = [verdict for path in paths for verdict in _check_path(auditor, path)]
    if installed:
        verdicts += map(_as_installed, auditor.audit(installed_binaries(target.interpreter)))
    failures = sum(not verdict.fits for verdict in verdicts)
    if as_json:
        report = {
            "ok": not failures,
            "python": str(target.interpreter.executable),
            "torch": {name: getattr(torch, name) for name in ("version", "cxx11_abi", "cuda")},
            "binaries": [{"ok": verdict.fits, **asdict(verdict)} for verdict in verdicts],
        }
        print(json.dumps(report, indent=2))
        return not failures
    for verdict in verdicts:
        print(verdict.describe())
    fitting = len(verdicts) - failures
    count = f"{fitting} of {len(verdicts)} binaries fit" if verdicts else "no binary here uses"
    print(f"{count} torch {torch.version} ({target.interpreter.executable})")
    return not failures


def _check_path(auditor: Auditor, path: Path) -> list[Verdict]:
    if path.is_dir():
        verdicts = auditor.audit(folder_binaries(path))
        wheels = sorted(path.glob("*.whl"))
        inside = [verdict for wheel in wheels for verdict in _check_path(auditor, wheel)]
        return [*(replace(v, name=str(path / v.name)) for v in verdicts), *inside]
    if not path.is_file():
        raise BuildError(f"{path} does not exist. Name a wheel, a .so file or a folder.")
    if path.suffix.lower() == ".whl":
        with wheel_binaries(path) as files:
            return [replace(v, name=f"{path}: {v.name}") for v in auditor.audit(files)]
    return auditor.audit({str(path): path}, path.parent.glob("*.so*"))


def _as_installed(verdict: Verdict) -> Verdict:
    """A builder's folder in RUNPATH is a flaw in a wheel, but breaks no installed package."""
    findings = (replace(f, fatal=f.fatal and f.cause != "runpath") for f in verdict.findings)
    return replace(verdict, findings=tuple(findings))
