"""Builds a precompiled header in the cache, keeps it up to date, and checks that it is safe."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from hashlib import sha256

from ..._util.lock import locked
from .. import JOURNAL_VARIABLE, depfile, journal, process
from ..files import read_text, scratch, which, write_atomically
from ..invocation import Invocation
from ..job import Job
from ..memory import GIB, Memory
from .peers import MODULE_MACRO

_FORMAT = 1
_MOST_KEPT = 4  # each takes most of a gigabyte
_RECENT_SECONDS = 3600
_LEAST_DISK, _LEAST_MEMORY = 3 * GIB, 3 * GIB


class PrecompiledHeader:
    """The precompiled form of some library headers, for one compiler and one set of flags."""

    def __init__(self, root: str, compiler: Invocation, names: list[str]) -> None:
        self._root, self._compiler = root, compiler
        self.text = "".join(f"#include <{name}>\n" for name in names)
        path = compiler.environ.get("PATH", "")
        programs = [os.path.realpath(which(word, path)) for word in compiler.program]
        # The text as it is now, since a new header may be found before one that was precompiled.
        self._meaning = _meaning_of(compiler, self.text)
        key = _digest([_file_stats(programs), compiler.argv(), names, self._meaning])
        self.folder = f"{root}/{_FORMAT}-{key}"
        self.path = f"{self.folder}/torch.h"  # gcc and clang look for torch.h.gch beside it

    def is_safe_for(self, flags: Invocation, prelude: str) -> bool:
        """Whether a prelude preprocesses to the same code and macros with this header as without.

        This catches a macro that configures torch, and a project's header that shadows a library's.
        """
        alone = self._meaning and _meaning_of(flags, prelude)
        if not alone or prelude == self.text:
            return bool(alone) and alone == self._meaning
        return alone == _meaning_of(self._compiler, self.text + prelude)

    def make(self) -> list[str] | None:
        """Precompile the header if it is out of date. Return its files, or None on failure."""
        try:
            with locked(self.folder) as lock:
                if not lock or _is_recent(f"{self.folder}/failed"):
                    return None
                os.utime(self.folder)
                if not (self._fresh_files() or self._precompile()):
                    return None
                return self._fresh_files()
        except OSError:
            return None

    def _fresh_files(self) -> list[str] | None:
        """Return the files in the precompiled header, or None if it is missing or out of date."""
        with contextlib.suppress(OSError):
            files = depfile.read(f"{self.folder}/torch.d")
            if read_text(f"{self.folder}/marks") == _digest(
                _file_stats([*files, f"{self.path}.gch"])
            ):
                return files
        return None

    def _precompile(self) -> bool:
        """Build the .gch file, and return whether that worked. `make` retries after an hour."""
        self._evict()
        if shutil.disk_usage(self.folder).free < _LEAST_DISK or Memory().total < _LEAST_MEMORY:
            journal.record("notice", "too little disk or memory to precompile torch's headers")
            return False
        write_atomically(self.path, self.text)
        partial, listing = f"{self.path}.{os.urandom(4).hex()}", f"{self.folder}/torch.d"
        call = self._compiler.changed(
            [],
            *(f"-ffile-prefix-map={self.folder}=precompiled", "-MD", "-MF", listing),
            *("-c", "-x", "c++-header", self.path, "-o", partial),
        )
        # Debug information names the working folder, which must not be one project's.
        inside = call.under(["env", "-C", self.folder, f"PWD={self.folder}"])
        job = Job(inside, "header", "torch's headers, precompiled")
        if (outcome := job.run()).status:
            write_atomically(f"{self.folder}/failed", os.fsdecode(outcome.messages))
            journal.record("notice", f"cannot precompile torch's headers: see {self.folder}/failed")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
            return False
        job.report("header", outcome)
        os.replace(partial, f"{self.path}.gch")
        marks = _file_stats([*depfile.read(listing), f"{self.path}.gch"])
        write_atomically(f"{self.folder}/marks", _digest(marks))
        return True

    def _evict(self) -> None:
        """Remove the least recently used headers, except those used in the last hour."""
        folders = [entry.path for entry in os.scandir(self._root)]
        for folder in sorted(folders, key=os.path.getmtime)[:-_MOST_KEPT]:
            if not _is_recent(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _meaning_of(compiler: Invocation, text: str) -> str:
    """Return `_preprocessed_digest`, which is computed once for all the jobs of a build."""
    if not (folder := os.environ.get(JOURNAL_VARIABLE)):
        return _preprocessed_digest(compiler, text)
    kind = f"meaning-{_digest([compiler.argv(), text, os.getcwd()])}"
    with locked(f"{folder}/{kind}-lock"):
        if not journal.read(kind):
            journal.record(kind, _preprocessed_digest(compiler, text))
    return journal.read(kind)[0]


def _preprocessed_digest(compiler: Invocation, text: str) -> str:
    """Return a digest of the preprocessed lines and final macros of `text`, or "" on an error."""
    write_atomically(source := f"{scratch()}/prelude.cpp", text)
    done = process.run(
        compiler.changed([], "-E", "-P", "-dD", "-w", source).argv(), compiler.environ
    )
    lines, macros = [], {}
    for line in os.fsdecode(done.output).splitlines():
        if line.startswith(("#define ", "#undef ")):
            name = line.split()[1].partition("(")[0]
            macros[name] = line.rstrip() if line[1] == "d" and not MODULE_MACRO.match(name) else ""
        elif line := line.strip():
            lines.append(line)
    return "" if done.status else _digest(sorted(filter(None, [*lines, *macros.values()])))


def _file_stats(paths: list[str]) -> list[tuple[str, int, int]]:
    """Return the size and time of change of each file that exists."""
    found = ((path, os.stat(path)) for path in paths if os.path.exists(path))
    return [(path, status.st_size, status.st_ctime_ns) for path, status in found]


def _is_recent(path: str) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) > time.time() - _RECENT_SECONDS


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:16]
