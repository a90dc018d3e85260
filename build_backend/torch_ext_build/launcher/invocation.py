"""A compiler with its arguments, and the reading and writing of response files."""

from __future__ import annotations

import os

from . import journal
from .command import Argument, Command
from .files import scratch, which, write_atomically

_DEEPEST_RESPONSE_FILE = 16
_LONGEST_COMMAND = 100_000  # bytes; Linux always allows 128 KiB


class Invocation:
    """A compiler, its command and its environment."""

    def __init__(self, program: list[str], command: Command, environ: dict[str, str]) -> None:
        self.program, self.command, self.environ = program, command, environ
        self.given: list[str] = []  # the original words, if the rules have changed nothing

    def changed(self, without: list[Argument], *words: str) -> Invocation:
        """Return a copy that lacks some arguments, and ends with more."""
        kept = [w for each in self.command.arguments if each not in without for w in each.words]
        command = Command([*kept, *words], is_nvcc=self.command.is_nvcc)
        return Invocation(self.program, command, self.environ)

    def under(self, prefix: list[str], environ: dict[str, str] | None = None) -> Invocation:
        """Return a copy that is run by another program, such as distcc."""
        return Invocation([*prefix, *self.program], self.command, environ or self.environ)

    @property
    def is_long(self) -> bool:
        """Whether its words must go into a response file."""
        return not self.given and sum(len(w) + 1 for w in self.command.words) > _LONGEST_COMMAND

    def argv(self) -> list[str]:
        words = self.given or self.command.words
        if self.is_long:
            quoted = ('"' + w.replace("\\", "\\\\").replace('"', '\\"') + '"\n' for w in words)
            write_atomically(path := f"{scratch()}/arguments", "".join(quoted))
            words = ["--options-file", path] if self.command.is_nvcc else [f"@{path}"]
        return [which(self.program[0], self.environ.get("PATH", "")), *self.program[1:], *words]


def expand_response_files(words: list[str], depth: int = 0) -> list[str]:
    """Replace gcc's @FILE and nvcc's --options-file with the words in those files."""
    expanded, remaining = [], iter(words)
    for word in remaining:
        given = [word]
        option, _, names = word.partition("=")
        if word in ("-optf", "--options-file"):
            given.append(next(remaining, ""))
            paths = given[1].split(",")
        elif option in ("-optf", "--options-file"):
            paths = names.split(",")
        else:
            paths = [word[1:]] if word[:1] == "@" else []
        try:
            inner = [word for path in paths for word in _words_in(path)]
        except (OSError, ValueError):
            paths = []  # the compiler will say what is wrong with it
        readable = paths and depth < _DEEPEST_RESPONSE_FILE
        expanded += expand_response_files(inner, depth + 1) if readable else given
    return expanded


def _words_in(path: str) -> list[str]:
    import shlex

    with open(path, "rb") as file:
        journal.record("read", os.path.abspath(path))
        return shlex.split(os.fsdecode(file.read()))
