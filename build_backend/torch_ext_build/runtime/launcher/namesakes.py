"""Notices a new header that would be found before one that a cached compile has read.

ccache checks the files that were read, and not those that were looked for. So a compile's messages,
which ccache stores, end with a digest of the files that have the name of one of its headers.
"""

from __future__ import annotations

import contextlib
import os
import re
from hashlib import sha256

from .aliases import SEARCHED, Aliases
from .command import Command

_RECORD = re.compile(rb"\[namesakes \w+\]\n")
# The argument of __has_include, or of a macro that may hand it on.
_PROBE = re.compile(rb'\(\s*[<"]([^>"\s\0]+)[>"]\s*\)')
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")


def record(
    command: Command, headers: list[str], own: list[str], aliases: Aliases, named: list[str]
) -> bytes:
    """Return the line for the disk as it is now.

    `own` are the headers of no known library, and `named` the folders whose paths the object holds.
    """
    listed = [
        f for name in _SEARCH_VARIABLES if name in os.environ for f in os.environ[name].split(":")
    ]
    searched = [*command.values(*SEARCHED, "-idirafter"), *listed]
    folders = dict.fromkeys([*searched, *map(os.path.dirname, own)])
    names: dict[str, set[str]] = {}  # by their first part
    for parts in (header.split("/") for header in headers):
        for start in range(max(0, len(parts) - 6), len(parts)):
            names.setdefault(parts[start], set()).add("/".join(parts[start:]))
    for path in own:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for name in map(os.fsdecode, _PROBE.findall(file.read())):
                names.setdefault(name.partition("/")[0], set()).add(name)
    found = set(named)
    for folder in folders:
        with contextlib.suppress(OSError):
            for first in names.keys() & {"..", *os.listdir(folder or ".")}:
                paths = (os.path.join(folder, name) for name in names[first])
                found.update(map(aliases.hide, filter(os.path.isfile, paths)))
    return f"[namesakes {sha256(ascii(sorted(found)).encode()).hexdigest()[:16]}]\n".encode()


def without_record(messages: bytes) -> bytes:
    return _RECORD.sub(b"", messages)
