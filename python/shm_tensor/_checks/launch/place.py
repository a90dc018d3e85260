"""Works out a process's rank and world size, and where their sources disagree."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlparse

from .environment import VARIABLES, Sourced, read_number, read_task
from .problems import Level, Problem, Refusal


@dataclass(frozen=True)
class Place:
    """A process's rank and world size, according to each source that gives them.

    Each list goes from the outermost launcher to the caller's argument, and the last entry wins.
    """

    ranks: list[Sourced]
    sizes: list[Sourced]
    # The rank or the size comes from a source that torch does not read.
    is_filled_in: bool

    @property
    def rank(self) -> int:
        return self.ranks[-1].value

    @property
    def size(self) -> int:
        return self.sizes[-1].value

    def only_enlarges_the_world(self) -> bool:
        """Whether the caller asks for more ranks than were started, but does not number them."""
        return self.ranks[-1].source == "RANK" and self.rank < self.sizes[0].value < self.size

    def problems(self) -> Iterator[Problem]:
        for numbers, meaning, alternative in (
            (self.sizes, "the number of processes that were started", "start that many processes"),
            (self.ranks, "this process's place in the job", "give each process its own rank"),
        ):
            for other in numbers[1:]:
                if other.value != numbers[0].value:
                    cause = f"{other} contradicts {numbers[0]}, {meaning}"
                    cure = f"Unset {other.source} or set it from {numbers[0].source} in each task"
                    cure = cure if other.source in VARIABLES else "Leave the argument out"
                    yield Problem(self._level(other), cause, f"{cure}, or {alternative}")
        if self.sizes and self.size < 1:
            cause = f"{self.sizes[-1]} leaves no room for a rank"
            yield Problem("failure", cause, "Set it to the number of processes")
        elif self.sizes and self.ranks and not 0 <= self.rank < self.size:
            allowed = f"{self.sizes[-1]} allows ranks 0 to {self.size - 1}"
            remedy = "The world size must count the processes of all nodes"
            yield Problem("failure", f"{self.ranks[-1]} is outside the world: {allowed}", remedy)

    def _level(self, number: Sourced) -> Level:
        """Says how serious it is that this number contradicts the launcher's."""
        if self.is_filled_in:
            return "failure"  # torch alone would refuse, and we do not guess.
        # The numbers may fit a job whose tasks each start several ranks, as with DeepSpeed.
        per_task, rest = divmod(self.size, tasks) if (tasks := self.sizes[0].value) > 0 else (0, 0)
        fits = per_task > 1 and rest == 0 and self.rank // per_task == self.ranks[0].value
        return "hint" if fits and number.source in VARIABLES else "warning"


def read_place(
    environ: Mapping[str, str], url: str = "env://", rank: Any = -1, world_size: Any = -1
) -> Place:
    """Collects the rank and world size from the launchers and init_process_group's arguments."""
    parts, task = urlparse(url), read_task(environ)
    query = dict(parse_qsl(parts.query))
    lists, is_filled_in = [], False
    for name, value, launchers in (
        ("rank", rank, task.rank),
        ("world_size", world_size, task.size),
    ):
        argument, variable = _argument(name, value, query), read_number(environ, name.upper())
        if not (argument or variable) and (text := environ.get(name.upper(), "").strip()):
            cause = f"{name.upper()}={text!r} is not a whole number"
            raise Refusal(cause, "Correct it where it is exported")
        lists.append(list(filter(None, (launchers, variable, argument))))
        is_filled_in |= not (argument or (variable and parts.scheme == "env"))
    return Place(lists[0], lists[1], is_filled_in)


def _argument(name: str, value: Any, query: Mapping[str, str]) -> Sourced | None:
    source = f"init_method's {name}" if name in query else f"the argument {name}"
    try:
        if name in query:
            return Sourced(source, int(query[name]))
        return None if value is None or value == -1 else Sourced(source, operator.index(value))
    except (TypeError, ValueError):
        raise Refusal(f"{source}={query.get(name, value)!r} is not an int", "Convert it") from None
