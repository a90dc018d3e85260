"""What an audit says about a binary."""

from __future__ import annotations

from dataclasses import dataclass

# The causes that a rebuild for this torch fixes.
FIXED_BY_REBUILD = ("abi", "torch-version", "cuda", "hip")
_DETAILS_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    """One problem with a binary. A finding that is not fatal is a warning."""

    cause: str  # docs/reference.md lists them
    message: str
    details: tuple[str, ...] = ()  # demangled symbols, libraries, or RUNPATH entries
    fatal: bool = True
    remedy: str = ""  # if it is not part of the message
    lacks: str = ""  # the library or the symbol that a trial load did not find

    @property
    def text(self) -> str:
        return f"{self.message} {self.remedy}".strip()

    def as_json(self) -> dict[str, object]:
        return {
            "cause": self.cause,
            "message": self.text,
            "details": self.details,
            "fatal": self.fatal,
        }

    def describe(self) -> list[str]:
        shown, hidden = (self.details[:_DETAILS_SHOWN], len(self.details) - _DETAILS_SHOWN)
        return [
            f"{'' if self.fatal else 'warning: '}{self.cause}: {self.text}",
            *(f"  {detail}" for detail in shown),
            *([f"  and {hidden} more"] if hidden > 0 else []),
        ]


@dataclass(frozen=True)
class Verdict:
    """The result for one binary that uses torch."""

    name: str
    findings: tuple[Finding, ...]
    archs: tuple[str, ...] = ()  # of its GPU code
    stable_abi: bool = False
    kernels: str = ""  # if it has only some

    @property
    def fits(self) -> bool:
        return not any(finding.fatal for finding in self.findings)

    def describe(self) -> str:
        facts = ["stable ABI"] * self.stable_abi
        facts += [f"GPU code for {' '.join(self.archs)}"] if self.archs else []
        facts += [f"only the kernels {self.kernels}"] if self.kernels else []
        title = f"{self.name} ({', '.join(facts)})" if facts else self.name
        lines = [line for finding in self.findings for line in finding.describe()]
        text = "\n      ".join([f"{'ok  ' if self.fits else 'FAIL'}  {title}", *lines])
        return text.encode(errors="backslashreplace").decode()  # a name can be any bytes


def unreadable(error: Exception) -> Finding:
    return Finding("unreadable", f"{error}.", remedy="Rebuild it or fetch it again.")
