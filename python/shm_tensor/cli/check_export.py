"""shm-tensor check-export: does an exported checkpoint hold every weight of its source?"""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from itertools import groupby

from .._checks.export.checkpoint import Checkpoint, read_checkpoint
from .._checks.export.findings import Finding, compare, is_derived
from ..errors import ShmTensorError
from .output import print_line

_FAILURES_LAST = ("note", "warning", "failure")
_NOTES_SHOWN_PER_KIND = 3


def run(arguments: argparse.Namespace) -> int:
    source = _read_source(arguments.source)
    export = read_checkpoint(arguments.export)
    findings = list(compare(source, export))
    findings.sort(key=lambda f: (_FAILURES_LAST.index(f.level), f.kind, f.name))
    failures = Counter(finding.kind for finding in findings if finding.level == "failure")
    if arguments.json:
        report = {
            "ok": not failures,
            "source_tensors": len(source.tensors),
            "export_tensors": len(export.tensors),
            "findings": [asdict(finding) for finding in findings],
        }
        print(json.dumps(report, indent=2))
    else:
        _print_findings(findings)
        print(_verdict(failures, source, export))
    return 1 if failures else 0


def _read_source(location: str) -> Checkpoint:
    """Reads the source, and raises if it is damaged: its missing weights would go unnoticed."""
    source = read_checkpoint(location)
    flaws = [f"{f}: {why}" for f, (kind, why) in source.damage.items() if "index" not in kind]
    flaws += [
        f"its index places {name} in {file}, which does not provide it"
        for name, file in source.dangling().items()
        if not is_derived(name, None)
    ]
    if flaws or not source.tensors:
        flaw = flaws[0] if flaws else "it has no tensors"
        remedy = "Give the original safetensors checkpoint first, and download it again if damaged"
        raise ShmTensorError(f"the source {location} is not a whole checkpoint ({flaw})", remedy)
    return source


def _print_findings(findings: list[Finding]) -> None:
    for label, group in groupby(findings, lambda finding: f"{finding.level:8}{finding.kind:11}"):
        lines = [f"{finding.name}: {finding.detail}" for finding in group]
        if label.startswith("note") and (more := len(lines[_NOTES_SHOWN_PER_KIND:])):
            lines[-more:] = [f"and {more} more, which --json lists"]
        for line in lines:
            print_line(label + line)


def _verdict(failures: Counter[str], source: Checkpoint, export: Checkpoint) -> str:
    counts = f"{len(source.tensors)} tensors in the source, {len(export.tensors)} in the export"
    if not failures:
        return f"The export has every weight ({counts}). Values were not compared."
    summary = ", ".join(f"{count} {kind}" for kind, count in failures.items())
    remedy = "Keep the checkpoint it was made from, and export or copy it again"
    return f"The export is not whole: {summary} ({counts}). {remedy}."
