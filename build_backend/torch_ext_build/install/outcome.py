"""The outcome for each package, and the table that reports them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._util.redact import redact
from .sources.receipt import Receipt

BUILT, CACHED, PUBLISHED, KEPT, FAILED = "built", "cached", "published", "kept", "failed"
_INTENTIONS = {BUILT: "build", CACHED: "reuse", PUBLISHED: "download", KEPT: "keep", FAILED: "fail"}
_RESULTS = {BUILT: "built", CACHED: "reused", PUBLISHED: "reused", KEPT: "kept", FAILED: "FAILED"}


@dataclass
class Outcome:
    name: str
    version: str
    result: str
    source: str
    reason: str = ""  # or the error
    log: Path | None = None
    wheel: Path | None = None
    replaces: str = ""  # another version, which is installed
    is_minor: bool = False  # an ordinary dependency
    missing_module: str = ""  # for lack of which its setup.py has failed
    origin: Mapping[str, Any] = field(default_factory=dict)  # as in direct_url.json
    seconds: float = 0
    receipt: Receipt | None = None  # if we have built it
    states: Mapping[str, str] | None = None  # of the outside files of a build that is cached


def table(outcomes: Iterable[Outcome], *, dry_run: bool) -> str:
    """Return a row for each package, and then each failure's error.

    New ordinary dependencies get rows only in a dry run, and otherwise share one line.
    """
    outcomes, words = list(outcomes), _INTENTIONS if dry_run else _RESULTS
    rows = [
        (each.name, each.version, words[each.result], each.source, _first_line(each))
        for each in outcomes
        if dry_run or each.replaces or not each.is_minor
    ]
    rows = [("package", "version", "action" if dry_run else "result", "source", "why"), *rows]
    rows = [(a, b, c, redact(d), e) for a, b, c, d, e in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    new = (each for each in outcomes if each.result != KEPT and not each.replaces)
    minor = [f"{each.name}-{each.version}" for each in new if each.is_minor]
    if minor and not dry_run:
        lines.append(f"and the published wheels of {', '.join(minor)}")
    for each in (each for each in outcomes if each.result == FAILED):
        lines += ["", f"{each.name}:", textwrap.indent(_failure_text(each), "  ")]
    return redact("\n".join(lines))


def _first_line(outcome: Outcome) -> str:
    if outcome.result == FAILED:
        return "see below"
    return outcome.reason + f"; replaces {outcome.replaces}" * bool(outcome.replaces)


def _failure_text(outcome: Outcome) -> str:
    return outcome.reason + (f"\n  The log is {outcome.log}" if outcome.log else "")


def only_with(kernels: object) -> str:
    """Return what a reason must add for a build that has only some kernels."""
    return f", with only the kernels {kernels}" if kernels else ""
