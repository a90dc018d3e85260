"""Finds the causes of a hang: the ends of the chains in the graph of waits, and its cycles."""

from collections import defaultdict
from collections.abc import Iterable

from . import findings
from .findings import Finding
from .mismatch import find_miss
from .run import Run
from .waits import Wait, WaitGraph

_ENDINGS = ("died", "left")


def find_causes(run: Run, graph: WaitGraph) -> tuple[list[Finding], list[int]]:
    """Returns the causes, earliest first, and the ranks that merely ended after the first cause."""
    waiters: dict[int, list[Wait]] = defaultdict(list)
    for waits in graph.waits.values():
        for wait in waits:
            waiters[wait.peer].append(wait)
    causes: list[Finding] = []
    explained: set[int] = set()

    def add(finding: Finding, ranks: Iterable[int]) -> None:
        """Adds a cause. It explains `ranks`, and all that wait for them, directly or not."""
        reached = [rank for rank in ranks if rank not in explained]
        explained.update(reached)
        for rank in reached:  # A breadth-first search: the list grows during the loop.
            behind = {wait.rank for wait in waiters[rank]} - explained
            explained.update(behind)
            reached += behind
        finding.blocked = sorted(set(reached) - {*finding.ranks, *(w.rank for w in finding.waits)})
        causes.append(finding)

    # A receive behind its own full backlog is stuck whatever the sender does.
    for rank, waits in graph.waits.items():
        for wait in waits:
            if wait.op.backlog_full and wait.op.direction == "recv" and rank not in explained:
                add(findings.full_backlog(run, graph, wait), [rank, wait.peer])
    for rank, waits in graph.waits.items():
        if not waits and any(wait.rank not in explained for wait in waiters[rank]):
            add(_end_of_chain(run, graph, rank, waiters[rank]), [rank])
    for rank, waits in graph.waits.items():
        if waits and rank not in explained:
            cycle = _cycle_from(graph, rank)
            finding = _backlog_or_mismatch(run, graph, cycle) or findings.cycle(run, cycle)
            add(finding, [wait.rank for wait in cycle])

    order = {rank: position for position, rank in enumerate(graph.waits)}
    causes.sort(key=lambda finding: min(order[wait.rank] for wait in finding.waits))
    causes = causes or _failures_without_waiters(run)
    # A launcher ends the other ranks after the first failure.
    later = [cause.ranks[0] for cause in causes[1:] if cause.kind in _ENDINGS]
    return causes[:1] + [cause for cause in causes[1:] if cause.kind not in _ENDINGS], later


def _end_of_chain(run: Run, graph: WaitGraph, rank: int, waiters: list[Wait]) -> Finding:
    """Explains a rank that others wait for, and that is not waiting itself."""
    first = graph.first_wait_for[rank]
    waiters = [first, *(wait for wait in waiters if wait.rank != first.rank)]
    has_record = rank in run.records and run.written(rank) >= first.since
    if rank in graph.gone:
        if first.channel.peer_state != "closed" and not run.has_exited(rank):
            return findings.died(run, rank, waiters)
        return _backlog_or_mismatch(run, graph, waiters) or findings.left(run, rank, waiters)
    if (finding := _backlog_or_mismatch(run, graph, waiters)) is not None:
        return finding
    if run.has_exited(rank):
        if run.written(rank) <= first.until:
            return findings.left(run, rank, waiters)
    elif not has_record:
        return findings.no_record(run, rank, waiters)
    return findings.not_waiting(run, rank, waiters)


def _backlog_or_mismatch(run: Run, graph: WaitGraph, waits: list[Wait]) -> Finding | None:
    """Returns a full backlog or a missed message that explains one of the waits."""
    for wait in waits:
        if wait.op.backlog_full:
            return findings.full_backlog(run, graph, wait)
    for wait in waits:
        if (miss := find_miss(run, wait)) is not None:
            return findings.mismatch(run, graph, wait, miss)
    return None


def _cycle_from(graph: WaitGraph, rank: int) -> list[Wait]:
    """Returns the cycle that the waits from `rank` lead to. Every rank reached must wait."""
    path: dict[int, Wait] = {}
    while rank not in path:
        path[rank] = graph.waits[rank][0]
        rank = path[rank].peer
    return list(path.values())[list(path).index(rank) :]


def _failures_without_waiters(run: Run) -> list[Finding]:
    """Returns the deaths and errors that left no rank waiting on a channel."""
    lost_peer = [channel for channel in run.channels if channel.peer_state == "died"]
    lost_peer.sort(key=lambda channel: run.written(channel.rank))
    dead = dict.fromkeys(channel.peer for channel in lost_peer if not run.has_exited(channel.peer))
    errors = filter(None, (findings.failed(run, rank) for rank in run.records))
    return [*errors, *(findings.died(run, rank, []) for rank in dead)]
