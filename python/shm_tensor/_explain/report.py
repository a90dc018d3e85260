"""Puts the findings, the shares of waiting and the notes together, as text and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from .causes import find_causes
from .describe import describe_silence, describe_wait
from .findings import Finding
from .records import SECOND
from .run import Run
from .shares import StageShare, stage_shares
from .waits import Wait, build_graph, hang_limit, last_waits
from .words import capitalized, count, format_duration, format_ranks, subject

_FINDINGS_SHOWN = 2
_STAGES_SHOWN = 8
_NOTES_SHOWN = 5
_EVEN = 0.05
_HOW_TO_GET_RECORDS = (
    "Start the job with SHM_TENSOR_TRACE_DIR set to this folder. Ranks write there on a failure "
    "and at exit, and while they run if you add --ask."
)


@dataclass
class Report:
    run: Run
    findings: list[Finding]
    shares: list[StageShare]
    notes: list[str]
    timeline: str | None = None

    @property
    def is_healthy(self) -> bool:
        return bool(self.run.records) and not self.findings

    @property
    def slowest(self) -> StageShare | None:
        """The stage that waits least, of those that do not run ahead."""
        if len(self.shares) < 2:
            return None
        return min(self.shares, key=lambda one: (one.runs_ahead, one.waiting))


def make_report(run: Run, notes: list[str]) -> Report:
    limit = hang_limit(run)
    findings, ended_later = find_causes(run, build_graph(run, limit))
    own = []
    if ended_later:
        own.append(f"{capitalized(format_ranks(ended_later))} ended too, after the first failure.")
    if missing := run.missing_ranks() - {rank for one in findings for rank in one.ranks}:
        own.append(f"There is no record of {format_ranks(missing)}.")
    if findings:
        return Report(run, findings, [], own + notes)
    return Report(run, [], stage_shares(run), own + _health_notes(run, limit) + notes)


def _health_notes(run: Run, limit: int) -> list[str]:
    """Returns notes on long waits and unreceived messages, for a run that is not stuck."""
    notes = []
    waits = [wait for record in run.records.values() for wait in last_waits(run, record)]
    if waits and (longest := max(waits, key=lambda wait: wait.duration)).duration >= SECOND:
        enough = format_duration(limit)
        notes.append(f"{describe_wait(run, longest)} In this run, a hang begins at {enough}.")
    for channel in run.channels:
        if channel.unasked and (channel.state == "closed" or run.has_exited(channel.rank)):
            notes.append(
                f"{capitalized(run.name(channel.rank))} never asked for "
                f"{count(len(channel.unasked), 'message')} from {run.name(channel.peer)}, "
                f"beginning with {subject(channel.unasked[0])}."
            )
    return notes + describe_silence(run, limit)


def as_lines(report: Report) -> list[str]:
    if not report.run.records:
        lines = ["There are no records to read.", f"  {_HOW_TO_GET_RECORDS}"]
    elif report.findings:
        lines = [line for one in report.findings[:_FINDINGS_SHOWN] for line in _finding_lines(one)]
        if rest := report.findings[_FINDINGS_SHOWN:]:
            ranks = format_ranks(rank for finding in rest for rank in finding.ranks)
            lines.append(f"And {count(len(rest), 'more finding')} on {ranks}, which --json lists.")
    else:
        lines = _healthy_lines(report)
    lines += [f"Note: {note}" for note in report.notes[:_NOTES_SHOWN]]
    if (more := len(report.notes) - _NOTES_SHOWN) > 0:
        lines.append(f"And {count(more, 'more note')}, which --json lists.")
    if report.timeline is not None:
        lines.append(f"Timeline for Perfetto: {report.timeline}")
    return lines


def _finding_lines(finding: Finding) -> list[str]:
    blocked = [f"Held up in turn: {format_ranks(finding.blocked)}."] if finding.blocked else []
    body = [*finding.details, *blocked, f"Remedy: {finding.remedy}"]
    return [finding.cause, *(f"  {line}" for line in body)]


def _healthy_lines(report: Report) -> list[str]:
    verdict = f"Nothing is stuck in the records of {count(len(report.run.records), 'rank')}."
    if (slowest := report.slowest) is None:
        return [f"{verdict} There are too few transfers to compare stages."]
    if any(one.runs_ahead for one in report.shares):
        why = "which waits least of those that do not run ahead"
    elif max(one.waiting for one in report.shares) - slowest.waiting < _EVEN:
        why = "though all wait about equally"
    else:
        why = "which waits least"
    lines = [f"{verdict} The slowest is {_stage_name(slowest)}, {why}."]
    least = sorted(report.shares, key=lambda one: (one is not slowest, one.waiting))
    shown = [one for one in report.shares if one in least[:_STAGES_SHOWN]]
    width = max(len(_stage_name(one)) for one in shown)
    lines += [
        f"  {_stage_name(one):{width}}  waits {one.waiting:4.0%} of the time"
        + (", and runs ahead" if one.runs_ahead else "")
        for one in shown
    ]
    if rest := least[_STAGES_SHOWN:]:
        lines.append(f"  {len(rest)} more wait {rest[0].waiting:.0%} to {rest[-1].waiting:.0%}.")
    if len(slowest.ranks) > 1:
        lines.append(f"  Within stage {slowest.stage}, rank {slowest.ranks[0]} waits least.")
    return lines


def _stage_name(share: StageShare) -> str:
    if share.stage is None:
        return format_ranks(share.ranks)
    return f"stage {share.stage} ({format_ranks(share.ranks)})"


def as_json(report: Report) -> dict[str, Any]:
    return {
        "ok": report.is_healthy,
        "ranks": len(report.run.records),
        "findings": [
            vars(finding) | {"waits": [_wait_json(report.run, wait) for wait in finding.waits]}
            for finding in report.findings
        ],
        "stages": [asdict(share) for share in report.shares],
        "slowest": report.slowest and asdict(report.slowest),
        "notes": report.notes + ([] if report.run.records else [_HOW_TO_GET_RECORDS]),
        "timeline": report.timeline,
    }


def _wait_json(run: Run, wait: Wait) -> dict[str, Any]:
    keys = ("direction", "state", "tag", "phase", "chunk", "microbatch", "label")
    return {
        "rank": wait.rank,
        "stage": run.stages.get(wait.rank),
        "peer": wait.peer,
        "channel": wait.channel.name,
        **{key: getattr(wait.op, key) for key in keys},
        "seconds": wait.duration / SECOND,
    }
