"""Reads a 64-bit little-endian ELF file as ld.so does: by its segments and its dynamic table.

Builds without isolation may have no pyelftools, and run-time images have no binutils. Every loop
here is bounded by the file's size, and any damage is an ElfError.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from .._util.errors import BuildError
from ..launcher.fatbin import Code, codes_in

ELF_MAGIC = b"\x7fELF\x02\x01"
DT_NEEDED, DT_SONAME, DT_RPATH, DT_RUNPATH = 1, 14, 15, 29
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 4, 5, 6, 10
_DT_GNU_HASH, _DT_VERSYM, _DT_VERDEF, _DT_VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE
_PT_LOAD, _PT_DYNAMIC = 1, 2
_SHT_STRTAB, _SHT_DYNSYM = 3, 11
_STB_LOCAL, _STB_GLOBAL = 0, 1
_VER_FLG_WEAK, _VERSION_INDEX = 2, 0x7FFF
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_MACHINES = {21: "ppc64le", 62: "x86_64", 183: "aarch64", 243: "riscv64", 258: "loongarch64"}
_MOST_TAGS = 10_000
_DAMAGED = "a truncated or damaged ELF file"


class ElfError(Exception):
    """The file is not a shared object that can be read."""


class Version(NamedTuple):
    library: str
    name: str  # such as GLIBCXX_3.4.30


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int
    alignment: int


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.EMFILE):  # which says nothing of the file
            cure = "Raise this shell's limits (ulimit -v and -n), or run it on another node."
            raise BuildError(f"a library cannot be read: {error.strerror}. {cure}") from None
        raise ElfError(error.strerror) from None
    except (struct.error, LookupError, OverflowError, ValueError):
        raise ElfError(_DAMAGED) from None


class SharedObject:
    """A memory-mapped ELF file. Symbols, versions and sections are parsed on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading():
            with path.open("rb") as file:
                if (start := file.read(len(ELF_MAGIC))) != ELF_MAGIC:
                    raise ElfError(
                        f"{'not a 64-bit little-endian ELF' if start else 'an empty'} file"
                    )
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            machine, table, size, count = self._unpack("<H12xQ14xHH", 0x12)
            self.machine: str = _MACHINES.get(machine, f"machine {machine}")
            starts = (table + index * size for index in range(count))
            self._segments = [_Segment(*self._unpack("<I4xQQ8xQ8xQ", start)) for start in starts]
            self.dynamic_offset, self.tags = self._dynamic_table()
            self._values = dict(self.tags)
            self.strings_offset = self._table(_DT_STRTAB)
            self._strings_end = self.strings_offset + self._values.get(_DT_STRSZ, 0)
            # Strings may overlap, so a damaged table could yield far more text than it holds.
            self._text_left = 32 * min(self._strings_end, len(self._data))
            self.needed = self._texts(DT_NEEDED)
            self.soname = next(iter(self._texts(DT_SONAME)), None)
            self.has_rpath = DT_RUNPATH not in self._values  # DT_RPATH, which its libraries inherit
            paths = self._texts(DT_RPATH if self.has_rpath else DT_RUNPATH)
        self.runpath = [entry for text in paths for entry in text.split(":") if entry]

    @property
    def largest_page(self) -> int:
        """The largest page size under which it can be loaded."""
        return min((each.alignment for each in self._segments if each.kind == _PT_LOAD), default=0)

    def verify(self) -> None:
        """Parse the lazily read parts now, and raise ElfError if any is damaged."""
        _ = self._sections, self.required, self.needed_versions

    @cached_property
    def defined(self) -> frozenset[str]:
        """The symbols that it exports."""
        with _reading():
            entries = self._symbol_entries()
            offsets = (name for name, info, home in entries if home and info >> 4 != _STB_LOCAL)
            # Splitting the table at once is quicker. It misses names that are suffixes of others.
            table = self._data[self.strings_offset : self._strings_end]
            starts = accumulate((len(text) + 1 for text in table.split(b"\0")), initial=0)
            whole = dict(zip(starts, os.fsdecode(table).split("\0"), strict=False))
            return frozenset(whole.get(offset) or self._string(offset) for offset in offsets)

    @cached_property
    def required(self) -> frozenset[str]:
        """The symbols that are undefined and not weak."""
        return frozenset(self._undefined)

    @cached_property
    def needed_versions(self) -> Mapping[int, Version]:
        """The symbol versions that it needs from its libraries, by version index."""
        found = {}
        with _reading():
            visited = 0
            for start, (library, first, _) in self._chain(self._table(_DT_VERNEED), "<4xIII"):
                for _, (flags, index, name, _) in self._chain(start + first, "<4xHHII"):
                    if (visited := visited + 1) > _VERSION_INDEX:
                        raise ElfError(_DAMAGED)
                    if not flags & _VER_FLG_WEAK:
                        found[index] = Version(self._string(library), self._string(name))
        return found

    @cached_property
    def defined_versions(self) -> frozenset[str]:
        with _reading():
            entries = self._chain(self._table(_DT_VERDEF), "<12xII")
            names = (self._unpack("<I", start + first)[0] for start, (first, _) in entries)
            return frozenset(map(self._string, names))

    def version_of(self, symbol: str) -> Version | None:
        """Return the library and the version to which a required symbol is bound, if it is."""
        if not (table := self._table(_DT_VERSYM)):
            return None
        with _reading():
            (index,) = self._unpack("<H", table + 2 * self._undefined[symbol])
        return self.needed_versions.get(index & _VERSION_INDEX)

    @cached_property
    def device_code(self) -> set[Code]:
        """The GPU code that is ready to run, without what was only input to a device link."""
        if not (section := self._sections.get(b".nv_fatbin")):
            return set()
        end = min(section.offset + section.size, len(self._data))
        return codes_in(self._data, min(section.offset, end), end)

    def name_offsets(self) -> list[int]:
        """Return where each symbol's and each library's name starts in the string table."""
        libraries = [value for tag, value in self.tags if tag in (DT_NEEDED, DT_SONAME)]
        return [*libraries, *(entry[0] for entry in self._symbol_entries())]

    def may_name(self, symbol: str) -> bool:
        """Whether the string table holds this name: a quick test to make before `defined`."""
        end = min(self._strings_end, len(self._data))
        return self._data.find(os.fsencode(symbol) + b"\0", self.strings_offset, end) >= 0

    def library_names(self) -> Iterator[str]:
        """Yield the file name in each C string that may be a shared object's path."""
        for found in re.finditer(rb"\.so(\.\d+)*(?=\0)", self._data):
            text = self._data[max(found.start() - 256, 0) : found.end()]
            yield os.fsdecode(text.rpartition(b"\0")[2].rpartition(b"/")[2])

    def text_starting(self, prefix: bytes) -> str | None:
        """Return the first C string in the file that starts with `prefix`."""
        start = self._data.find(prefix)
        return None if start < 0 else os.fsdecode(self._data[start : start + 200].split(b"\0")[0])

    def string_bytes(self, offset: int) -> bytes:
        start = self.strings_offset + offset
        end = self._data.find(b"\0", start, self._strings_end)
        self._text_left -= end - start
        if end < 0 or self._text_left < 0:
            raise ElfError(_DAMAGED)
        return self._data[start:end]

    def _string(self, offset: int) -> str:
        return os.fsdecode(self.string_bytes(offset))

    def _texts(self, wanted: int) -> list[str]:
        return [self._string(value) for tag, value in self.tags if tag == wanted]

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(layout, self._data, offset)

    def _dynamic_table(self) -> tuple[int, list[tuple[int, int]]]:
        mapped = [each for each in self._segments if each.kind in (_PT_LOAD, _PT_DYNAMIC)]
        if not mapped or any(each.offset + each.size > len(self._data) for each in mapped):
            raise ElfError(_DAMAGED)
        # A static program has none, and a file of debug information an empty one.
        table = next((each for each in mapped if each.kind == _PT_DYNAMIC and each.size), None)
        if table is None:
            return 0, []
        tags: list[tuple[int, int]] = []
        for index in range(min(table.size // 16, _MOST_TAGS)):
            tag, value = self._unpack("<qQ", table.offset + 16 * index)
            if not tag:
                break
            tags.append((tag, value))
        if not {_DT_STRTAB, _DT_SYMTAB} <= {tag for tag, _ in tags}:
            raise ElfError(_DAMAGED)
        return table.offset, tags

    def _table(self, tag: int) -> int:
        """Return the file offset of the table that a tag points to, or 0 if there is none."""
        if (address := self._values.get(tag)) is None:
            return 0
        for each in self._segments:
            if each.kind == _PT_LOAD and 0 <= address - each.address < each.size:
                return each.offset + address - each.address
        raise ElfError(_DAMAGED)

    def _chain(self, start: int, layout: str) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yield the offset and fields of each record in a list, linked by their last field."""
        for _ in range(_VERSION_INDEX if start else 0):
            yield start, (record := self._unpack(layout, start))
            if not record[-1]:
                return
            start += record[-1]

    @cached_property
    def _sections(self) -> dict[bytes, _Section]:
        with _reading():
            table, size, count, names = self._unpack("<Q10xHHH", 0x28)
            starts = (table + index * size for index in range(count))
            sections = [_Section(*self._unpack("<II16xQQ", start)) for start in starts]
            if sections and sections[names].kind != _SHT_STRTAB:
                raise ElfError(_DAMAGED)
            starts = (sections[names].offset + section.name for section in sections)
            texts = (self._data[start : start + 32].split(b"\0")[0] for start in starts)
            return dict(zip(texts, sections, strict=True))

    @cached_property
    def _undefined(self) -> dict[str, int]:
        with _reading():
            return {
                self._string(name): index
                for index, (name, info, home) in enumerate(self._symbol_entries())
                if not home and info >> 4 == _STB_GLOBAL
            }

    def _symbol_entries(self) -> Iterator[tuple[int, int, int]]:
        start = self._table(_DT_SYMTAB)
        end = start + _SYMBOL.size * (self._symbol_count() if start else 0)
        if end > len(self._data):
            raise ElfError(_DAMAGED)
        return _SYMBOL.iter_unpack(self._data[start:end])

    def _symbol_count(self) -> int:
        """Return the number of dynamic symbols, from .dynsym or else from a hash table.

        The dynamic table does not give it.
        """
        with contextlib.suppress(ElfError):
            if (section := self._sections.get(b".dynsym")) and section.kind == _SHT_DYNSYM:
                return section.size // _SYMBOL.size
        if table := self._table(_DT_HASH):
            return self._unpack("<4xI", table)[0]
        count, first, filter_words = self._unpack("<III", table := self._table(_DT_GNU_HASH))
        buckets = table + 16 + 8 * filter_words
        starts = struct.iter_unpack("<I", self._data[buckets : buckets + 4 * count])
        if (last := int(max(starts, default=(0,))[0])) < first:
            return first
        chain = buckets + 4 * (count + last - first)
        ends = (self._unpack("<I", chain + 4 * step)[0] & 1 for step in range(_MOST_TAGS))
        return last + 1 + next((step for step, is_end in enumerate(ends) if is_end), 0)


@cache
def own_machine() -> str:
    """Return the CPU that this Python is for."""
    return SharedObject(Path(sys.executable)).machine
