"""Reads pip's output, to explain a failure and to find the source that caused it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..sources.source import Source

_NAME = r"([A-Za-z0-9][\w.-]*)"
_STEP = re.compile(r"(Collecting|Processing|Requirement already satisfied:) (.*)")
_NOT_FOUND = re.compile(
    rf"satisfies the requirement ({_NAME}.*?) (?:\(from {_NAME}\S*\) )?\(from versions: (.*)\)"
)
_CAUSE = re.compile(rf"(?:you ask for )?{_NAME}")
_NETWORK = re.compile(r"WARNING: (Retrying.*broken by '(.*)'|(40[13] Error.*))")
_ERROR = re.compile(r"(?m)^ERROR: (.*(?:\n +\S.*){0,6})")  # with the start of its list
_DISCARDED = re.compile(r"Requested .* (has (?:inconsistent|invalid) .*)")
# A headline after a cross, and a paragraph after an arrow.
_DIAGNOSTIC = re.compile(r"(?m)^ *\u00d7 (.*)(?:\n *\u2570\u2500> (.*(?:\n {4,}\S.*)*))?")
_VERSIONS_SHOWN = 5


@dataclass(frozen=True)
class Limit:
    """Why the target holds a package to some versions, and what the user can do about it."""

    cause: str
    cure: str = (
        "torch is never changed here. Ask for a version that accepts that, change torch first, "
        "or replace that requirement with --override"
    )


class ResolveError(BuildError):
    """pip could not resolve or fetch something."""

    def __init__(
        self, text: str, source: Source | None, *, missing: str = "", is_conflict: bool = False
    ) -> None:
        super().__init__(text)
        self.source = source  # the one to blame: the others may resolve without it
        self.missing = missing  # a package of which no index has a fitting version
        self.is_conflict = is_conflict


class PipOutput:
    def __init__(
        self, sources: Sequence[Source], limits: Mapping[str, Limit], constraint_files: str = ""
    ) -> None:
        """`constraint_files` are from pip's own settings, which an image may have made."""
        self._sources, self._constraint_files = sources, constraint_files
        self._limits: dict[str, list[Limit]] = {}  # what holds a package to its versions
        for constraint, limit in limits.items():
            self._limits.setdefault(re.split("[<>=!~]", constraint)[0], []).append(limit)
        self._lines: list[str] = []
        self._last_read = "its input"
        self.current: Source | None = None  # the source that pip is working on
        self._needed_by = {source.name: source for source in sources if source.name}
        self._own_error: BuildError | None = None

    def follow(self, lines: Sequence[str]) -> None:
        """Keep pip's lines, and track which of the user's sources each step is for."""
        self._lines += lines
        for step, text in (found.groups() for found in filter(None, map(_STEP.match, lines))):
            path = text.partition(" (from ")[0]
            is_file, self._last_read = step == "Processing", path
            word = re.split(
                r"-\d" if is_file else r"[^\w.-]", Path(path).name if is_file else text
            )[0]
            if number := re.search(r"\(line (\d+)\)", text):
                self.current = next(iter(self._sources[int(number[1]) - 1 :]), None)
            else:  # pip does not say who has asked for a file
                own = (
                    s
                    for s in self._sources
                    if s.path and s.path.is_relative_to(os.path.abspath(path))
                )
                self.current = next(own, None) or self._needed_by.get(canonicalize_name(word))
            self._note(word)

    def _note(self, name: str) -> None:
        """Attribute a package to the current source, unless another has needed it first."""
        if self.current:
            self._needed_by.setdefault(canonicalize_name(name), self.current)

    def note_described(self, metadata: str) -> None:
        """Attribute a project and its requirements to the current source."""
        for name in re.findall(rf"(?m)^(?:Name|Requires-Dist): *{_NAME}", metadata):
            self._note(name)

    @contextlib.contextmanager
    def describing(self) -> Iterator[None]:
        """Catch a BuildError from making metadata, to report it in place of pip's vaguer error."""
        try:
            yield
        except BuildError as error:
            self._own_error = error

    def error(self) -> ResolveError:
        """Return the error for a failed run of pip."""
        if self._own_error:
            return ResolveError(str(self._own_error), self.current)
        if "The conflict is caused by:" in self._lines:
            return self._conflict(
                self._lines[self._lines.index("The conflict is caused by:") + 1 :]
            )
        if found := next(filter(None, map(_NOT_FOUND.search, self._lines)), None):
            return self._not_found(*found.groups())
        cause = next(self._causes(), "pip has failed with no output")
        of_line = re.search(r"line (\d+)", cause) if "requirements.txt" in cause else None
        source = self._sources[int(of_line[1]) - 1] if of_line and self._sources else self.current
        return ResolveError(re.sub(r" \(from [^(]*\(line \d+\)\)", "", cause), source)

    def _causes(self) -> Iterator[str]:
        """Yield the texts that may explain a failure, best first. git's say more than pip's."""
        text = "\n".join(self._lines)
        if submodule := re.search(
            r"fatal: (clone of '.*' into submodule|Unable to checkout).*", text
        ):
            first = re.findall(r"(?m)^ *(?:remote: )?fatal: (.*)", text)[0]
            yield "; ".join(dict.fromkeys([first, submodule[0].removeprefix("fatal: ")]))
        for prefix in (" *fatal: ", " *error: (?=pathspec)"):
            yield from re.findall(rf"(?m)^{prefix}(.*)", text)
        if "ERROR: Exception:" in self._lines:  # a traceback follows
            yield f"pip has crashed while reading {self._last_read}: {self._lines[-1]}"
        yield from (" ".join(error.split()) for error in _ERROR.findall(text))
        for headline, details in _DIAGNOSTIC.findall(text):
            yield f"{headline.rstrip('.')}: {' '.join(details.split())}" if details else headline
        yield from re.findall(r"(?m)^error: (.*)", text)
        yield from self._lines[-1:]

    def _conflict(self, lines: Sequence[str]) -> ResolveError:
        listed = itertools.takewhile(lambda line: line.startswith("    "), lines)
        causes = [re.sub("^The user requested ", "you ask for ", line.strip()) for line in listed]
        asked = [cause for cause in dict.fromkeys(causes) if "(constraint)" not in cause]
        names = (canonicalize_name(found[1]) for found in map(_CAUSE.match, asked) if found)
        source = next((self._needed_by[name] for name in names if name in self._needed_by), None)
        limits = []
        for name, specifier in re.findall(rf"\(constraint\) {_NAME}(.*)", "\n".join(causes)):
            if "<0" in specifier.split(","):
                gone = canonicalize_name(name)
                return ResolveError(f"it needs {gone}, which has failed.", source, missing=gone)
            if canonicalize_name(name) in self._limits:
                return self._target_conflict(asked, canonicalize_name(name), source)
            limits.append(f"a constraint is {name}{specifier}")
        text = f"the requirements conflict: {'; '.join([*asked[:5], *limits])}. Loosen one."
        if limits and self._constraint_files:
            text += (
                f" pip takes constraints from {self._constraint_files}, by PIP_CONSTRAINT or its "
                f"configuration. PIP_CONSTRAINT={os.devnull} turns those off."
            )
        return ResolveError(text, source, is_conflict=True)

    def _target_conflict(
        self, asked: Sequence[str], name: str, source: Source | None
    ) -> ResolveError:
        """Return the error for a requirement that conflicts with what the target has or needs."""
        limits = self._limits[name]
        causes = " and ".join(limit.cause for limit in limits)
        text = f"{' and '.join(asked[:3])}, but {causes}, and {limits[-1].cure}."
        return ResolveError(text, source, is_conflict=True)

    def _not_found(self, wanted: str, name: str, parent: str | None, versions: str) -> ResolveError:
        name = canonicalize_name(name)
        source = self._needed_by.get(canonicalize_name(parent or name))
        if name in self._limits:
            asking = f"{parent} depends on" if parent else "you ask for"
            return self._target_conflict([f"{asking} {wanted}"], name, source)
        needed = f", which {parent} needs" if parent else ""
        for found in filter(None, map(_DISCARDED.search, reversed(self._lines))):
            if name in canonicalize_name(found[0]):
                text = f"pip has discarded {wanted.removesuffix(' (unavailable)')}{needed}"
                return ResolveError(f"{text}: it {found[1]}", source, missing=name)
        text = f"no index has {wanted}{needed}"
        if trouble := next(filter(None, map(_NETWORK.match, reversed(self._lines))), None):
            cause = re.sub(r"<[^>]*>:? ?", "", trouble[2] or trouble[3])
            text += f" ({cause}). Check the network and the index settings."
        elif versions == "none":
            text += ". Check the name and the index settings."
        else:
            text += f". The newest are {', '.join(versions.split(', ')[-_VERSIONS_SHOWN:])}."
        return ResolveError(text, source, missing=name)
