"""What a rank's file holds. Times are nanoseconds since the epoch, by that rank's host."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SECOND = 10**9
HISTORY_LENGTH = 256


class Operation(NamedTuple):
    """One row: a send, a receive, or a message that nobody has asked for."""

    direction: str
    state: str
    tag: int | None
    dtype: str | None
    shape: str | None
    bytes: int | None
    route: str | None
    message: int | None
    started: int
    wait_began: int | None
    finished: int | None
    stage: int | None
    phase: str | None
    chunk: int | None
    microbatch: int | None
    label: str | None
    any_source: bool
    backlog_full: bool
    error: str | None


def _timeout_of(op: Operation) -> Operation:
    """Returns a row for the timeout of a Work that finished after its caller had given up."""
    waited = re.search(r"timed out after (\d{1,9}(\.\d+)?) s", op.error or "")
    if waited and op.wait_began:
        op = op._replace(finished=op.wait_began + round(float(waited[1]) * SECOND))
    return op._replace(state="timeout")


@dataclass(eq=False)
class ChannelRecord:
    """One rank's end of a channel."""

    rank: int
    peer: int
    name: str
    id: str | None
    state: str
    peer_state: str
    backlog_bytes: int
    backlog_limit: int
    pending: list[Operation]
    pending_omitted: int
    history: list[Operation]

    def __post_init__(self) -> None:
        """Summarises the rows in one pass, while they are still in the processor's cache."""
        self.unasked = [op for op in self.pending if op.state == "unasked"]
        self.done: list[Operation] = []
        """The transfers that succeeded, without the waits in connect()."""
        self.not_done: list[Operation] = []
        """The rest of the history, and the timeouts of those that succeeded too late."""
        self.departures: dict[int, int] = {}
        """When each message was sent, by its number."""
        self.arrivals: dict[int, int] = {}
        """When each message was received, or else buffered."""
        last_begun = last_finished = longest_wait = 0
        for op in self.history:
            if op.state != "done" or op.tag is None:
                self.not_done.append(op)
                continue
            self.done.append(op)
            message, started, began = op.message, op.started, op.wait_began
            finished = op.finished or started
            if started > last_begun:
                last_begun = started
            if finished > last_finished:
                last_finished = finished
            if op.error is not None:
                self.not_done.append(_timeout_of(op))
            # The wait for the first message is left out: it includes the peer's start-up.
            elif began and message != 1 and finished - began > longest_wait:
                longest_wait = finished - began
            if message is not None and op.direction == "send":
                self.departures[message] = started
            elif message is not None:
                self.arrivals[message] = finished
        self.last_begun, self.last_finished = last_begun, last_finished
        self.longest_wait = longest_wait
        for op in self.pending:
            if op.message is not None and op.direction == "send":
                self.departures[op.message] = op.started
            elif op.message is not None and op.state == "unasked":
                self.arrivals[op.message] = op.started


@dataclass(eq=False)
class RankRecord:
    file: str
    rank: int
    world_size: int | None
    host: str
    pid: int
    started: int
    written: int
    reason: str
    stack: list[str] | None
    channels: list[ChannelRecord]

    @cached_property
    def last_begun(self) -> int:
        """The latest start of a transfer that succeeded, or 0."""
        return max((channel.last_begun for channel in self.channels), default=0)

    @cached_property
    def last_finished(self) -> int:
        """The latest end of a transfer that succeeded, or 0."""
        return max((channel.last_finished for channel in self.channels), default=0)
