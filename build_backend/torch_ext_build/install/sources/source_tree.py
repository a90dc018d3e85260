"""Hashes a project's source files, and finds the variables that its build scripts mention."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..._util.run import run

_SKIPPED_FOLDERS = re.compile(r"\.git|__pycache__|CMakeFiles|\.eggs|.*\.egg-info|\.\w+_cache")
_SETUPTOOLS_OUTPUT = re.compile(r"(lib|temp|bdist|scripts)([.-].*)?")
_OUTPUT_MARKERS = {"pyvenv.cfg", "conda-meta", "CMakeCache.txt", "meson-private", "CACHEDIR.TAG"}
_BUILD_SCRIPT = re.compile(
    r"setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|(GNUm|M|m)akefile|meson\.build|configure"
    r"|.*\.(cmake|mk|sh)"
)
_C_FAMILY = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inl")
_LARGE_FILE = 64 << 20  # a checkpoint or a data set, which would take long to read
_SECONDS_TO_READ = 60
_LARGEST_SCRIPT = 1 << 20


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def fingerprint(path: Path) -> str:
    """Return text that changes with a file's content and its executable bit.

    A very large file counts by its size and date.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "no regular file"
        is_large = status.st_size > _LARGE_FILE
        content = f"{status.st_size} {status.st_mtime_ns}" if is_large else file_digest(path)
        return f"{content} {bool(status.st_mode & stat.S_IXUSR)}"
    except OSError as error:
        return str(error.strerror)


def files_under(root: Path, skipped: Collection[Path] = ()) -> Iterator[Path]:
    """Yield the files that may be sources, following links and skipping venvs and build output."""
    seen = set(map(os.path.realpath, skipped))
    for folder, children, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        is_output = folder != str(root) and _OUTPUT_MARKERS.intersection([*files, *children])
        # After `cmake .` the sources lie among the output.
        if (is_output and "CMakeLists.txt" not in files) or real in seen:
            children.clear()
            continue
        seen.add(real)
        pattern = _SETUPTOOLS_OUTPUT if folder == str(root / "build") else _SKIPPED_FOLDERS
        children[:] = sorted(name for name in children if not pattern.fullmatch(name))
        own = (name for name in files if name != ".git" and not name.startswith(".torch-ext-build"))
        yield from (Path(folder, name) for name in sorted(own))


@dataclass(frozen=True)
class SourceTree:
    """The fingerprints of a project's files at one moment, and its git revision."""

    root: Path
    files: Mapping[str, str]  # fingerprints, by path under the root
    revision: str  # from `git describe`, which many projects use for their version
    is_whole: bool = True

    @classmethod
    def read(
        cls, root: Path, skipped: Collection[Path] = (), *, may_give_up: bool = False
    ) -> SourceTree:
        """Hash the files under `root`.

        With `may_give_up`, reading stops after a minute, and the tree's digest then matches no
        other.
        """
        files, deadline = {}, time.monotonic() + _SECONDS_TO_READ
        for path in files_under(root, skipped):
            files[str(path.relative_to(root))] = fingerprint(path)
            if may_give_up and time.monotonic() > deadline:
                return cls(root, files, os.urandom(16).hex(), is_whole=False)
        describe = ["git", "-C", str(root), "describe", "--always", "--tags", "--long"]
        is_checkout = any((folder / ".git").exists() for folder in (root, *root.parents))
        return cls(root, files, run([*describe, "--abbrev=40"]).output if is_checkout else "")

    def without(self, outputs: Mapping[str, str]) -> SourceTree:
        """Return the tree without the outputs of earlier builds, unless they have since changed."""
        kept = {name: mark for name, mark in self.files.items() if outputs.get(name) != mark}
        return replace(self, files=kept)

    @cached_property
    def files_digest(self) -> str:
        return digest_of(sorted(self.files.items()))

    @property
    def digest(self) -> str:
        return digest_of(self.files_digest, self.revision)

    @cached_property
    def _scripts(self) -> dict[str, str]:
        names = (name for name in self.files if _BUILD_SCRIPT.fullmatch(os.path.basename(name)))
        return {name: _text_of(self.root / name) for name in names}

    @property
    def may_use_cuda(self) -> bool:
        has_kernels = any(name.endswith(".cu") for name in self.files)
        return has_kernels or any(re.search("CUDA|nvcc", text) for text in self._scripts.values())

    def mentioned_variables(self) -> set[str]:
        """Return the variable names in the build scripts. One that ends in _ is a prefix.

        Reads by CMake, make, the shell or a copy of os.environ cannot be tracked, so their text is
        searched instead.
        """
        patterns = {
            ".py": r"""["']([A-Z][A-Z0-9]*_\w*|[A-Z]{2,})["'{]""",
            ".toml": r"""\benv(?:\.|\s*=\s*["'])(\w+)""",
        }
        other = r"(?:ENV\{|\bENV +|\$[({]?|\bifn?def +)([A-Za-z_]\w+)"
        found = set()
        for name, text in self._scripts.items():
            is_cmake = name.endswith((".cmake", "CMakeLists.txt"))
            pattern = r"\bENV[{ ] *(\w+)" if is_cmake else patterns.get(Path(name).suffix, other)
            found.update(re.findall(pattern, text))
        return found


def outside_includes(files: Iterable[Path]) -> set[Path]:
    """Return the folders of the headers that these files include by ../ or an absolute path."""
    headers = (
        Path(os.path.normpath(file.parent / included))
        for file in files
        if file.suffix in _C_FAMILY
        for included in re.findall(r'#\s*include\s*["<]((?:\.\.)?/[^">]+)', _text_of(file))
    )
    return {header.parent for header in headers if header.is_file()}


def _text_of(path: Path) -> str:
    is_small = os.path.isfile(path) and path.stat().st_size < _LARGEST_SCRIPT
    return os.fsdecode(path.read_bytes()) if is_small and os.access(path, os.R_OK) else ""
