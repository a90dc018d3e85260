"""Which findings are fatal, and where. Unless this says otherwise, a finding speaks for itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ..config.settings import Settings
from .checks import Verdict

# A fixed folder in RUNPATH is a flaw in a published wheel, but a local one may need /opt/mpi/lib.
_HARMLESS_LOCALLY = ("runpath",)


def for_installed(verdict: Verdict) -> Verdict:
    return _excusing(verdict, _HARMLESS_LOCALLY)


def for_build(verdict: Verdict, settings: Settings) -> Verdict:
    if settings.audit.value == "warn":
        return _excusing(verdict, [finding.cause for finding in verdict.findings])
    allowed = ("cuda",) if settings.allow_cuda_mismatch.value else ()
    return _excusing(verdict, (*_HARMLESS_LOCALLY, *allowed))


def _excusing(verdict: Verdict, causes: Collection[str]) -> Verdict:
    findings = (replace(f, fatal=f.fatal and f.cause not in causes) for f in verdict.findings)
    return replace(verdict, findings=tuple(findings))
