"""Builds a precompiled header in the cache, keeps it up to date, and checks that it is safe."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from hashlib import sha256

from ..._util.lock import locked
from .. import journal
from ..command import Command
from ..depfile import Depfile
from ..files import read_text, write_atomically
from ..invocation import Invocation
from ..job import Job
from ..memory import GIB, Memory
from .peers import MODULE_MACRO

_FORMAT = 1
_MOST_KEPT = 4  # each takes most of a gigabyte
_RECENT_SECONDS = 3600
_PREPROCESSING_SECONDS = 600
_LEAST_DISK, _LEAST_MEMORY = 3 * GIB, 3 * GIB
_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")


class PrecompiledHeader:
    """The precompiled form of some library headers, for one compiler and one set of flags."""

    def __init__(self, root: str, compiler: Invocation, names: list[str]) -> None:
        self._root, self._compiler = root, compiler
        self.text = "".join(f"#include <{name}>\n" for name in names)
        programs = [os.path.realpath(shutil.which(word) or word) for word in compiler.program]
        variables = [os.environ.get(name) for name in _VARIABLES]
        key = _digest(
            [_file_stats(programs), compiler.program, compiler.command.words, variables, names]
        )
        self.folder = f"{root}/{_FORMAT}-{key}"
        self.path = f"{self.folder}/torch.h"  # gcc and clang look for torch.h.gch beside it

    def is_safe_for(self, flags: Command, prelude: str) -> bool:
        """Whether a prelude preprocesses to the same code and macros with this header as without.

        This catches a macro that configures torch, and a project's header that shadows a library's.
        The answer is kept in the journal for the rest of the build.
        """
        try:
            key = _digest([self.folder, prelude, flags.words, os.getcwd()])
            os.makedirs(self.folder, exist_ok=True)
            os.utime(self.folder)
            with journal.build_lock(key):
                if not (answer := journal.look_up(f"proof-{key}")):
                    alone = _preprocessed_digest(Invocation(self._compiler.program, flags), prelude)
                    after = alone and _preprocessed_digest(self._compiler, self.text + prelude)
                    answer = "same" if alone and alone == after else "differs"
                    journal.record(f"proof-{key}", answer)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return answer == "same"

    def make(self) -> list[str] | None:
        """Precompile the header if it is out of date. Return its files, or None on failure."""
        try:
            with locked(self.folder, quietly=True) as lock:
                if lock is None or _is_recent(f"{self.folder}/failed"):
                    return None
                if not (self._fresh_files() or self._precompile()):
                    return None
                return self._fresh_files()
        except OSError:
            return None

    def _fresh_files(self) -> list[str] | None:
        """Return the files in the precompiled header, or None if it is missing or out of date."""
        with contextlib.suppress(OSError):
            files = Depfile(f"{self.folder}/torch.d").files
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
        partial, listing = f"{self.folder}/partial.gch", f"{self.folder}/torch.d"
        command = self._compiler.command.copy()
        command.append(f"-ffile-prefix-map={self.folder}=precompiled", "-MD", "-MF", listing)
        command.append("-c", "-x", "c++-header", self.path, "-o", partial)
        # Debug information names the working folder, which must not be one project's.
        inside = ["env", "-C", self.folder, f"PWD={self.folder}", *self._compiler.program]
        job = Job(Invocation(inside, command), "header", "torch's headers, precompiled")
        if (outcome := job.run()).status:
            write_atomically(f"{self.folder}/failed", os.fsdecode(outcome.messages))
            journal.record("notice", f"cannot precompile torch's headers: see {self.folder}/failed")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
            return False
        job.report("header", outcome)
        os.replace(partial, f"{self.path}.gch")
        marks = _file_stats([*Depfile(listing).files, f"{self.path}.gch"])
        write_atomically(f"{self.folder}/marks", _digest(marks))
        return True

    def _evict(self) -> None:
        """Remove the least recently used headers, except those used in the last hour."""
        folders = [entry.path for entry in os.scandir(self._root)]
        for folder in sorted(folders, key=os.path.getmtime)[:-_MOST_KEPT]:
            if not _is_recent(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _preprocessed_digest(compiler: Invocation, text: str) -> str | None:
    """Return a digest of the preprocessed lines and final macros of `text`, in any order."""
    command = compiler.command.copy()
    command.append("-E", "-P", "-dD", "-w", "-x", "c++", "-")
    done = subprocess.run(
        Invocation(compiler.program, command).argv(),
        input=os.fsencode(text),
        capture_output=True,
        timeout=_PREPROCESSING_SECONDS,
        check=False,
    )
    lines, macros = [], {}
    for line in os.fsdecode(done.stdout).splitlines():
        if line.startswith(("#define ", "#undef ")):
            name = line.split()[1].partition("(")[0]
            macros[name] = line.rstrip() if line[1] == "d" and not MODULE_MACRO.match(name) else ""
        elif line := line.strip():
            lines.append(line)
    return None if done.returncode else _digest(sorted(filter(None, [*lines, *macros.values()])))


def _file_stats(paths: list[str]) -> list[tuple[str, int, int]]:
    """Return the size and modification time of each file that exists."""
    found = ((path, os.stat(path)) for path in paths if os.path.exists(path))
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]


def _is_recent(path: str) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) > time.time() - _RECENT_SECONDS


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:16]
