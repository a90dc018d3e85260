"""Which findings are fatal, and where. Unless this says otherwise, a finding speaks for itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..config.settings import Settings
from .findings import Finding, Verdict
from .providers import MEDIA

# As in libaddon_torch28-cuda.so.
FOR_ONE_TORCH, _VARIES = re.compile(r"torch[-_]?\d"), re.compile(r"\d+|cpu|cuda|rocm|xpu")


def for_build(verdict: Verdict, settings: Settings) -> Verdict:
    if settings.audit.value == "warn":
        return _excusing(verdict, [finding.cause for finding in verdict.findings])
    return _excusing(verdict, ("cuda",) if settings.allow_cuda_mismatch.value else ())


def for_check(verdicts: Sequence[Verdict], owner_of: Callable[[str], str]) -> list[Verdict]:
    """Only warn of a binary that its package can do without. `owner_of` names the package."""
    fitting = [verdict.name for verdict in verdicts if verdict.fits]
    served = set(map(kind_of, fitting))
    return [
        _excused(verdict, kind_of(verdict.name) in served, fitting, owner_of)
        for verdict in verdicts
    ]


def kind_of(name: str) -> str:
    """Return what a binary's name shares with its builds for other torches."""
    return _VARIES.sub("", name) if FOR_ONE_TORCH.search(name) else name


def _excused(
    verdict: Verdict, has_twin: bool, fitting: Sequence[str], owner_of: Callable[[str], str]
) -> Verdict:
    fatal = [finding for finding in verdict.findings if finding.fatal]
    if not fatal:
        return verdict
    if has_twin:
        why = "a build of it for another torch does"
    elif all(map(_is_optional, fatal)) and owner_of(verdict.name) in map(owner_of, fitting):
        why = "the rest of its package loads without it"
    else:
        return verdict
    unused = Finding("unused", f"it does not load, and {why}.", fatal=False)
    excused = _excusing(verdict, [finding.cause for finding in fatal])
    return replace(excused, findings=(unused, *excused.findings))


def _is_optional(finding: Finding) -> bool:
    """Whether it is of a media back end, or of a module for another Python, which this ignores."""
    is_for_media = finding.cause == "library" and all(map(MEDIA.match, finding.details))
    return is_for_media or (finding.cause == "python" and not finding.details)


def _excusing(verdict: Verdict, causes: Collection[str]) -> Verdict:
    findings = (replace(f, fatal=f.fatal and f.cause not in causes) for f in verdict.findings)
    return replace(verdict, findings=tuple(findings))
