"""Edits a shared object's RUNPATH or needed libraries in place, without moving any bytes."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping, Sequence

from .reader import DT_NEEDED, DT_RPATH, DT_RUNPATH, SharedObject

_PATH_TAGS = (DT_RPATH, DT_RUNPATH)


def rewrite_runpath(binary: SharedObject, entries: Sequence[str]) -> bool:
    """Replace the RUNPATH in the file. Return False if there is no room for the new one."""
    text, names, edits = os.fsencode(":".join(entries)), binary.name_offsets(), {}
    for start in (value for tag, value in binary.tags if tag in _PATH_TAGS):
        end = start + len(binary.string_bytes(start)) + 1
        # The linker stores a name as the tail of any longer string that ends with it.
        room = min([end, *(name for name in names if start <= name < end)]) - start
        if text and len(text) >= room:
            return False
        edits[binary.strings_offset + start] = text.ljust(room, b"\0")
    if not text:
        kept = (struct.pack("<qQ", *entry) for entry in binary.tags if entry[0] not in _PATH_TAGS)
        edits[binary.dynamic_offset] = b"".join(kept).ljust(16 * len(binary.tags), b"\0")
    _write(binary, edits)
    binary.runpath = list(entries)
    return True


def rename_needed(binary: SharedObject, names: Mapping[str, str]) -> bool:
    """Rename needed libraries in the file, each to a name of the same length.

    Return False, and change nothing, if another name shares the bytes that would change.
    """
    offsets, edits = binary.name_offsets(), {}
    for start in (value for tag, value in binary.tags if tag == DT_NEEDED):
        old = binary.string_bytes(start)
        if (new := os.fsencode(names.get(os.fsdecode(old), old))) == old:
            continue
        changed = [start + index for index in range(len(old)) if old[index] != new[index]]
        # Names that end where this one does share bytes with it.
        sharing = [
            other
            for other in offsets
            if start - 1000 < other <= changed[-1]
            and other + len(binary.string_bytes(other)) == start + len(old)
        ]
        if sharing != [start]:
            return False
        edits[binary.strings_offset + start] = new
    _write(binary, edits)
    return True


def _write(binary: SharedObject, edits: Mapping[int, bytes]) -> None:
    with binary.path.open("r+b") as file:
        for offset, data in edits.items():
            file.seek(offset)
            file.write(data)
