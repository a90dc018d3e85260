"""One line of the report."""

import json
import re
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    detail: str
    remedy: str | None = None

    def line(self) -> str:
        remedy = f"  Remedy: {self.remedy}" if self.remedy else ""
        return f"{self.status:<8}{self.check:<14}{self.detail}{remedy}"

    def print_json(self) -> None:
        """Prints the finding as JSON, which is how a trial's process passes it to doctor."""
        print(f"\n{json.dumps(asdict(self))}", flush=True)


def _printable(text: str) -> str:
    """Returns the text on one line, without the password that a URL in it may hold."""
    return re.sub(r"(?<=://)[^/\s]+@", "****@", " ".join(text.split()))


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", _printable(detail))


def warning(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, "warning", _printable(detail), _printable(remedy))


def failure(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, "failure", _printable(detail), _printable(remedy))
