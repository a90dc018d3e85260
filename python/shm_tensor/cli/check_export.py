"""shm-tensor check-export: does an exported checkpoint hold every weight of its source?"""

import argparse
import json
import re
from collections import Counter
from dataclasses import asdict
from itertools import groupby

from .._checks.export.checkpoint import Checkpoint, read_checkpoint
from .._checks.export.findings import Finding, compare, is_derived
from ..errors import ShmTensorError
from .output import print_line

_FAILURES_LAST = ("note", "warning", "failure")
_SHOWN = {"note": 3, "warning": 10, "failure": 10}  # lines for each kind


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
    """Prints a line for the findings of a kind that differ only in a layer's number."""
    for (level, kind), of_kind in groupby(findings, lambda finding: (finding.level, finding.kind)):
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in of_kind:
            name = re.sub(r"(?<![^.])\d+(?![^.])", "*", finding.name)
            detail = "" if kind == "dangling" else finding.detail  # which names its shard
            groups.setdefault((name, detail), []).append(finding)
        listed = list(groups.values())
        lines = [
            f"{first.name}: {first.detail}" + f" (and {len(rest)} like it)" * bool(rest)
            for first, *rest in listed[: _SHOWN[level]]
        ]
        if more := sum(map(len, listed[_SHOWN[level] :])):
            lines.append(f"and {more} more, which --json lists")
        for line in lines:
            print_line(f"{level:8}{kind:11}{line}")


def _verdict(failures: Counter[str], source: Checkpoint, export: Checkpoint) -> str:
    counts = f"{len(source.tensors)} tensors in the source, {len(export.tensors)} in the export"
    if not failures:
        return f"The export has every weight ({counts}). Values were not compared."
    summary = ", ".join(f"{count} {kind}" for kind, count in failures.items())
    remedy = "Keep the checkpoint it was made from, and export or copy it again"
    return f"The export is not whole: {summary} ({counts}). {remedy}."
