"""Downgrades fatal findings to warnings, for a build or for `check`. No other code does."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...spec.settings import Settings
from .findings import Finding, Verdict
from .providers import MEDIA

# As in libaddon_torch28-cuda.so.
FOR_ONE_TORCH, _VARIES = re.compile(r"torch[-_]?\d"), re.compile(r"\d+|cpu|cuda|rocm|xpu")


def for_build(verdict: Verdict, settings: Settings) -> Verdict:
    """Apply the audit and allow-cuda-mismatch settings to a verdict."""
    if settings.audit.value == "warn":
        return _as_warnings(verdict, [finding.cause for finding in verdict.findings])
    return _as_warnings(verdict, ("cuda",) if settings.allow_cuda_mismatch.value else ())


def for_check(verdicts: Sequence[Verdict], owner_of: Callable[[str], str]) -> list[Verdict]:
    """Downgrade the failures of binaries that their package can do without.

    `owner_of` returns the package of a binary.
    """
    # A file for another CPU may be excused, but it does not load.
    native = (v for v in verdicts if all(finding.cause != "machine" for finding in v.findings))
    fitting = [verdict.name for verdict in native if verdict.fits]
    served = set(map(generic_name, fitting))
    return [
        _downgrade_if_unused(verdict, generic_name(verdict.name) in served, fitting, owner_of)
        for verdict in verdicts
    ]


def generic_name(name: str) -> str:
    """Return a binary's name without the parts that vary among its builds for several torches."""
    return _VARIES.sub("", name) if FOR_ONE_TORCH.search(name) else name


def _downgrade_if_unused(
    verdict: Verdict, has_alternative: bool, fitting: Sequence[str], owner_of: Callable[[str], str]
) -> Verdict:
    """Downgrade a failure if another build of the binary fits, or if the binary is optional."""
    fatal = [finding for finding in verdict.findings if finding.fatal]
    if not fatal:
        return verdict
    if has_alternative:
        why = "another build of it does"
    elif all(map(_is_optional, fatal)) and owner_of(verdict.name) in map(owner_of, fitting):
        why = "the rest of its package loads without it"
    else:
        return verdict
    unused = Finding("unused", f"it does not load, and {why}.", fatal=False)
    excused = _as_warnings(verdict, [finding.cause for finding in fatal])
    return replace(excused, findings=(unused, *excused.findings))


def _is_optional(finding: Finding) -> bool:
    """Whether a finding is about a media back end, or about a module for another Python."""
    is_for_media = finding.cause == "library" and all(map(MEDIA.match, finding.details))
    return is_for_media or (finding.cause == "python" and not finding.details)


def _as_warnings(verdict: Verdict, causes: Collection[str]) -> Verdict:
    findings = (replace(f, fatal=f.fatal and f.cause not in causes) for f in verdict.findings)
    return replace(verdict, findings=tuple(findings))
