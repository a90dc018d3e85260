"""Splits another program's command line into options and other words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

Option = tuple[str, str | None]


@dataclass
class Arguments:
    options: list[Option] = field(default_factory=list)  # each under its main name
    words: list[str] = field(default_factory=list)

    def has(self, *names: str) -> bool:
        return any(name in names for name, _ in self.options)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names and value is not None]

    def value(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def only(self, names: Iterable[str]) -> list[str]:
        """Return the options with these names, as words for another command."""
        wanted = set(names)
        return [n if v is None else f"{n}={v}" for n, v in self.options if n in wanted]

    def without(self, names: Iterable[str]) -> list[str]:
        return self.only({name for name, _ in self.options} - set(names))


class Grammar:
    """A program's options, written as `--name,--alias,-n`, with `=` after one that takes a value.

    An option that is not listed is treated as a flag.
    """

    def __init__(self, options: str, *, abbreviations: bool = False, last_command: str = ""):
        self._abbreviations = abbreviations
        self._last_command = last_command  # it runs a program, whose options are not ours
        self._known: dict[str, tuple[str, bool]] = {}
        for entry in options.split():
            names = entry.rstrip("=").split(",")
            self._known.update(dict.fromkeys(names, (names[0], entry.endswith("="))))

    def parse(self, words: Sequence[str]) -> Arguments:
        parsed, rest = Arguments(), iter(words)
        for word in rest:
            if word == "--":
                parsed.words.extend(rest)
            elif word.startswith("--"):
                spelled, equals, value = word.partition("=")
                name, takes_value = self._look_up(spelled)
                given = value if equals else next(rest, "") if takes_value else None
                parsed.options.append((name, given))
            elif word.startswith("-") and word != "-":
                parsed.options.extend(self._short_options(word, rest))
            elif parsed.words == [self._last_command]:
                parsed.words.extend([word, *rest])
            else:
                parsed.words.append(word)
        return parsed

    def _short_options(self, word: str, rest: Iterator[str]) -> Iterator[Option]:
        """Yield the options of a cluster, such as `-qUr FILE` or `-rFILE`."""
        for index, letter in enumerate(word[1:], 2):
            name, takes_value = self._known.get(f"-{letter}", (f"-{letter}", False))
            if takes_value:
                yield name, word[index:].removeprefix("=") or next(rest, "")
                return
            yield name, None

    def _look_up(self, spelled: str) -> tuple[str, bool]:
        if self._abbreviations and spelled not in self._known:
            matches = {found for name, found in self._known.items() if name.startswith(spelled)}
            if len(matches) == 1:
                return matches.pop()
        return self._known.get(spelled, (spelled, False))
