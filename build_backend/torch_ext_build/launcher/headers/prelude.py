"""Reads a source's prelude: the preprocessor directives before its first line of code.

A precompiled header can stand in for an #include only if none of the project's code precedes it.
"""

from __future__ import annotations

import os
import re
import zlib

from ..command import Command, is_inside

# The headers to precompile, and the prelude up to the last of them.
HeaderChoice = tuple[list[str], str]

_COMMENT = r"/\*.*?\*/|//(?:\\\r?\n|[^\n])*"
_SPACE = re.compile(rf"(?:[\s\ufeff]+|{_COMMENT})*", re.S)
_DIRECTIVE = re.compile(rf'#[ \t]*(\w*)((?:\\\r?\n|{_COMMENT}|"(?:\\.|[^"\\\n])*"|[^\n])*)', re.S)
_HEADER = re.compile(r'\s*(?:<([^>\n]+)>|"([^"\n]+)")')
_PASSED_ON = ("define", "undef", "else", "elif", "error", "warning")
_MOST_LINES = 2000


class Prelude:
    """A source's leading directives, with the project's own headers expanded in place.

    So each #include that is left names a library's header.
    """

    def __init__(self, source: str, command: Command, library_roots: list[str]) -> None:
        self._folders = [*command.values("-I"), *command.values("-isystem")]
        self._quoted_folders = command.values("-iquote")
        self._library_roots = library_roots
        self._lines: list[str] = []
        self._open: list[bool] = []  # for each open #if: True unless it is an include guard
        self._files: list[str] = []
        # For each unconditional #include: the number of lines through it, and of open #ifs.
        self.headers: dict[str, tuple[int, int]] = {}
        self._read(source)

    def up_to(self, headers: list[str]) -> str:
        """Return the prelude's text through the last of these headers, with open #ifs closed."""
        count, depth = max(self.headers[name] for name in headers)
        return "\n".join([*self._lines[:count], *["#endif"] * depth, ""])

    def _read(self, path: str) -> bool:
        """Append a file's directives. Return False at its first code or unknown directive."""
        if (real := os.path.realpath(path)) in self._files:
            return True  # a cycle: its include guard stops it, or it will not compile anyway
        try:
            with open(path, "rb") as file:
                text = os.fsdecode(file.read())
        except OSError:
            return False
        self._files.append(real)
        position, is_first, guards = 0, len(self._files) > 1, 0
        while (position := _after_space(text, position)) < len(text):
            found = _DIRECTIVE.match(text, position)
            if not found or len(self._lines) > _MOST_LINES:
                return False
            if found[1] == "pragma" and found[2].split()[:1] == ["once"]:
                name = f"_TORCH_EXT_BUILD_ONCE_{zlib.crc32(text.encode(errors='replace')):x}"
                self._lines += [f"#ifndef {name}", f"#define {name}"]
                self._open.append(False)
                guards += 1
            elif not self._add_directive(found, path, is_guard=is_first and found[1] == "ifndef"):
                return False
            position, is_first = found.end(), is_first and found[1] == "pragma"
        self._lines += ["#endif"] * guards
        del self._open[len(self._open) - guards :]
        self._files.pop()
        return True

    def _add_directive(self, directive: re.Match[str], path: str, *, is_guard: bool) -> bool:
        """Append one directive. Return False if the prelude must end here."""
        name = directive[1]
        if name == "include":
            header = _HEADER.match(directive[2])
            return bool(header and self._include(header[1] or header[2], path, bool(header[2])))
        if '__has_include("' in "".join(directive[2].split()):
            return False  # the answer depends on the file that asks
        if name in ("if", "ifdef", "ifndef"):
            self._open.append(not is_guard)
        elif name == "endif" and self._open:
            self._open.pop()
        elif name not in _PASSED_ON:
            return False
        self._lines.append(directive[0])
        return True

    def _include(self, name: str, includer: str, is_quoted: bool) -> bool:
        first = [os.path.dirname(includer), *self._quoted_folders] if is_quoted else []
        paths = (os.path.join(folder, name) for folder in [*first, *self._folders])
        path = next(filter(os.path.isfile, paths), None)
        if path and not is_library(path, self._library_roots):
            return self._read(path)
        self._lines.append(f"#include <{name}>")
        if not any(self._open):
            self.headers.setdefault(name, (len(self._lines), len(self._open)))
        return True


def is_library(path: str, roots: list[str]) -> bool:
    """Whether a path is among torch's, CUDA's, Python's or the system's headers."""
    spellings = (os.path.abspath(path), os.path.realpath(path))
    is_pythons = re.search(r"/include/python3[\d.]+t?(/|$)", spellings[0])
    return bool(is_pythons) or any(is_inside(s, root) for s in spellings for root in roots)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
