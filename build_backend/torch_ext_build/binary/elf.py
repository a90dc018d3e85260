"""The dynamic section and symbols of a 64-bit little-endian ELF shared object.

Builds without isolation may have no pyelftools, and run-time images have no binutils.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..runtime.fatbin import Code, codes_in

_MAGIC = b"\x7fELF\x02\x01"
_SHT_DYNAMIC, _SHT_DYNSYM = 6, 11
_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 14, 15, 29
_STB_LOCAL, _STB_GLOBAL = 0, 1


class ElfError(Exception):
    """The file is not a shared object that can be read."""


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


@dataclass(frozen=True)
class Symbols:
    defined: frozenset[str]
    required: frozenset[str]  # undefined and not weak


class SharedObject:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    raise ElfError("not a 64-bit little-endian ELF file")
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            (table,) = struct.unpack_from("<Q", self._data, 0x28)
            size, count, names = struct.unpack_from("<HHH", self._data, 0x3A)
            self._sections = [
                _Section(*struct.unpack_from("<II16xQQI", self._data, table + index * size))
                for index in range(count)
            ]
            (self.machine,) = struct.unpack_from("<H", self._data, 0x12)
            self._named = {self._string(names, section.name): section for section in self._sections}
            tags = [
                (tag, self._string(section.link, value))
                for section, (tag, value) in self._entries(_SHT_DYNAMIC, "<qQ")
                if tag in (_DT_NEEDED, _DT_RPATH, _DT_RUNPATH)
            ]
        except OSError as error:
            raise ElfError(error.strerror) from None
        except (struct.error, IndexError, OverflowError):
            raise ElfError("a truncated or damaged ELF file") from None
        if not self._sections:
            raise ElfError("an ELF file whose section table was removed")
        self.needed = [text for tag, text in tags if tag == _DT_NEEDED]
        paths = [text for tag, text in tags if tag != _DT_NEEDED]
        self.runpath = [entry for text in paths for entry in text.split(":") if entry]

    @cached_property
    def symbols(self) -> Symbols:
        defined, required = set(), set()
        try:
            for section, (name, info, home) in self._entries(_SHT_DYNSYM, "<IBxH16x"):
                if home and info >> 4 != _STB_LOCAL:
                    defined.add(self._string(section.link, name))
                elif not home and info >> 4 == _STB_GLOBAL:
                    required.add(self._string(section.link, name))
        except (struct.error, IndexError, OverflowError):
            raise ElfError("a truncated or damaged ELF file") from None
        return Symbols(frozenset(defined), frozenset(required))

    @cached_property
    def device_code(self) -> set[Code]:
        """The GPU code that is ready to run, without what was only input to a device link."""
        section = self._named.get(".nv_fatbin")
        if section is None:
            return set()
        return codes_in(self._data, section.offset, section.offset + section.size)

    def rewrite_runpath(self, entries: Sequence[str]) -> bool:
        """Replace the RUNPATH in the file, or return False if the new one is the longer."""
        text = os.fsencode(":".join(entries))
        dynamic = next(section for section in self._sections if section.kind == _SHT_DYNAMIC)
        strings = self._sections[dynamic.link].offset
        tags = [entry for _, entry in self._entries(_SHT_DYNAMIC, "<qQ")]
        names = [value for tag, value in tags if tag in (_DT_NEEDED, _DT_SONAME)]
        names += [entry[0] for _, entry in self._entries(_SHT_DYNSYM, "<I20x")]
        edits = {}
        for start in (value for tag, value in tags if tag in (_DT_RPATH, _DT_RUNPATH)):
            end = self._data.find(b"\0", strings + start) - strings + 1
            # The linker stores a name as the tail of any longer string that ends with it.
            room = min([end, *(name for name in names if start <= name < end)]) - start
            if text and len(text) >= room:
                return False
            edits[strings + start] = text.ljust(room, b"\0")
        if not text:
            kept = (struct.pack("<qQ", *e) for e in tags if e[0] not in (_DT_RPATH, _DT_RUNPATH))
            edits[dynamic.offset] = b"".join(kept).ljust(dynamic.size, b"\0")
        with self.path.open("r+b") as file:
            for offset, data in edits.items():
                file.seek(offset)
                file.write(data)
        self.runpath = list(entries)
        return True

    def text_starting(self, prefix: bytes) -> str | None:
        """The first C string in the file that starts with `prefix`."""
        start = self._data.find(prefix)
        return None if start < 0 else self._text_at(start)

    def _entries(self, kind: int, layout: str) -> Iterator[tuple[_Section, tuple[int, ...]]]:
        for section in self._sections:
            if section.kind == kind:
                table = self._data[section.offset : section.offset + section.size]
                for entry in struct.iter_unpack(layout, table):
                    yield section, entry

    def _string(self, table: int, offset: int) -> str:
        return self._text_at(self._sections[table].offset + offset)

    def _text_at(self, start: int) -> str:
        return os.fsdecode(self._data[start : self._data.find(b"\0", start)])
