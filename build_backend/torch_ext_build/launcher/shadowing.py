"""Detects a new header that shadows one that a cached compile has read.

ccache checks the files that were read, and not those that were searched for. So a record is added
to the compiler's messages, which ccache stores: a digest of every file on the include path that has
the name of one of the headers. A hit whose record differs from today's is stale.
"""

from __future__ import annotations

import contextlib
import os
import re
from hashlib import sha256

from .aliases import INCLUDE_OPTIONS, Aliases
from .command import Command

_RECORD = re.compile(rb"\[namesakes \w+\]\n")
# The argument of __has_include, or of a macro that may hand it on.
_PROBE = re.compile(rb'\(\s*[<"]([^>"\s\0]+)[>"]\s*\)')
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")


def record(
    command: Command, headers: list[str], own: list[str], aliases: Aliases, named: list[str]
) -> bytes:
    """Return the record for the files that exist now.

    `own` are the headers that belong to no known library. `named` are the folders whose paths the
    object contains.
    """
    listed = [
        f for name in _SEARCH_VARIABLES if name in os.environ for f in os.environ[name].split(":")
    ]
    searched = [*command.values(*INCLUDE_OPTIONS, "-idirafter"), *listed]
    folders = dict.fromkeys([*searched, *map(os.path.dirname, own)])
    # Each name by which a header may have been included, by that name's first component.
    names: dict[str, set[str]] = {}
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
                found.update(map(aliases.to_alias, filter(os.path.isfile, paths)))
    return f"[namesakes {sha256(ascii(sorted(found)).encode()).hexdigest()[:16]}]\n".encode()


def without_record(messages: bytes) -> bytes:
    return _RECORD.sub(b"", messages)
