"""A compiler with its arguments, and the reading and writing of response files."""

from __future__ import annotations

import os

from .command import Command
from .memory_file import open_memory_file

_DEEPEST_RESPONSE_FILE = 16
_LONGEST_COMMAND = 100_000  # bytes; Linux always allows 128 KiB


class Invocation:
    """A compiler and its command.

    `given` holds the original words, response files included, if the rules have changed nothing.
    """

    def __init__(
        self, program: list[str], command: Command, given: list[str] | None = None
    ) -> None:
        self.program, self.command, self.given = program, command, given

    def argv(self) -> list[str]:
        """Return the words to execute. A command that is too long goes into a response file."""
        words = self.command.words
        if not self.given and sum(len(word) + 1 for word in words) > _LONGEST_COMMAND:
            words = _as_response_file(words, is_nvcc=self.command.is_nvcc)
        return [*self.program, *(self.given or words)]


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
        return shlex.split(os.fsdecode(file.read()))


def _as_response_file(words: list[str], *, is_nvcc: bool) -> list[str]:
    """Move the words into a file in memory, which is gone when the compiler ends."""
    quoted = ('"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"\n' for word in words)
    descriptor = open_memory_file("arguments", inheritable=True)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(os.fsencode("".join(quoted)))
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return ["--options-file", path] if is_nvcc else [f"@{path}"]


def exec_compiler(argv: list[str], environ: dict[str, str] | None = None) -> None:
    """Replace this process with a compiler."""
    try:
        os.execvpe(argv[0], argv, os.environ if environ is None else environ)
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: error: cannot run this compiler: {error.strerror}\n"))
    os._exit(1)
