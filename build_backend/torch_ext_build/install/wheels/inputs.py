"""Tracks what a build reads besides its project: variables, and files elsewhere.

These are known only after the build, so they cannot be in the cache key. They are stored with the
result, and compared at each lookup.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._util.redact import redact
from ..sources.source_tree import digest_of, files_under, fingerprint, outside_includes

# Compilers, CMake and setuptools read these for every project.
_TOOL_VARIABLES = re.compile(
    r"(C|CPP|CXX|CUDA|LD|AR|NVCC_(PRE|AP)PEND_)FLAGS|CC|CXX|CPP|AR|LD(CXX)?SHARED|CUDAHOSTCXX"
    r"|CUDAARCHS|C(_INCLUDE_|PLUS_INCLUDE_)?PATH|LIBRARY_PATH|LD_RUN_PATH|PKG_CONFIG_PATH|FORCE_CUDA"
    r"|SOURCE_DATE_EPOCH|DIST_EXTRA_CONFIG|PYTORCH_(NVCC|ROCM_ARCH)|(CMAKE|SKBUILD|SETUPTOOLS)_\w+"
)
# These affect only where and how fast a wheel is built, or are covered by the plan.
_IRRELEVANT = re.compile(
    r"PATH|HOME|PWD|OLDPWD|USER|LOGNAME|SHELL|SHLVL|HOSTNAME|TERM|COLUMNS|LINES|LANG|LANGUAGE|CI"
    r"|TE?MP(DIR)?|(NO|FORCE)_COLOR|VERBOSE|MAKEFLAGS|VIRTUAL_ENV|LD_LIBRARY_PATH|(?i:\w+_proxy)"
    r"|\w*MAX_JOBS|NVCC_THREADS|CMAKE_BUILD_PARALLEL_LEVEL|CMAKE_\w+_LAUNCHER|TORCH_CUDA_ARCH_LIST"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES)|(OMP|MKL|OPENBLAS)_NUM_THREADS|_\w*|PYTHON[A-Z]+"
    r"|(LC|XDG|PIP|UV|CONDA|S?CCACHE|SSH|TORCH_EXT_BUILD|_?PYPROJECT_HOOKS|PEP517)_\w+"
)
_SECRET = re.compile(
    r"(?i)TOKEN|SECRET|PASSW|CRED|AUTH|PRIVATE|KEY(_?ID)?$|(^|[-_])(PAT|PASS|PWD?)$"
)
_SYSTEM_FOLDER = re.compile(r"/usr(/local)?/include(/\w+-linux-gnu)?|.*/include/python[\d.t]+")
_CPU = Path("/proc/cpuinfo")
_MOST_FILES = 20_000  # in one outside folder; a wheel that depends on more is never reused


@dataclass
class Reads:
    """The variables, files and folders that a build's processes have reported reading."""

    variables: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class PathRoots:
    """The roots to which stored paths are relative, so that they match in another checkout or venv.

    A stored name is `site:` and a path under site-packages, `beside:` and a path from the project,
    or `path:` and an absolute path.
    """

    project: Path
    sites: Sequence[Path]  # the stage first
    has_neighbours: bool  # false for a fetched project, which has no files beside it

    def name_of(self, path: Path) -> str:
        if site := next((site for site in self.sites if path.is_relative_to(site)), None):
            return f"site:{path.relative_to(site)}"
        return f"path:{path}"

    def paths_of(self, name: str) -> list[Path]:
        kind, _, text = name.partition(":")
        if kind == "site":
            return [site / text for site in self.sites if (site / text).exists()][:1]
        return [Path(os.path.normpath(self.project / text))]

    def fingerprint(self, name: str) -> str:
        """Return a digest of the file or folder that a stored name now refers to."""
        if name == f"path:{_CPU}":  # for -march=native
            return digest_of(re.findall(r"(?m)^(?:flags|Features).*", _CPU.read_text())[:1])
        marks = []
        for path in self.paths_of(name):
            for file in files_under(path, [self.project]) if path.is_dir() else [path]:
                marks.append((os.path.relpath(file, path), fingerprint(file)))
                if len(marks) > _MOST_FILES:
                    return os.urandom(16).hex()
        return digest_of(marks)


@dataclass(frozen=True)
class Inputs:
    """The state of the variables and outside files that a build has read."""

    names: Sequence[str]  # of variables, set or not
    values: Mapping[str, str]  # digests of those that were set
    files: Mapping[str, str]  # fingerprints, by their names in `PathRoots`

    @classmethod
    def of(
        cls, names: Collection[str], paths: Iterable[str], environ: Mapping[str, str], at: PathRoots
    ) -> Inputs:
        kept = sorted(name for name in names if not _IRRELEVANT.fullmatch(name))
        return cls(kept, _digests(kept, environ), {name: at.fingerprint(name) for name in paths})

    def changed_variables(self, environ: Mapping[str, str]) -> list[str]:
        now = _digests(self.names, environ)
        return sorted(
            name for name in {*now, *self.values} if now.get(name) != self.values.get(name)
        )

    def changed_files(self, at: PathRoots) -> list[str]:
        return [n.partition(":")[2] for n, mark in self.files.items() if at.fingerprint(n) != mark]

    def repeatable(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that were set and hold no secret, to store for a later rebuild."""
        values = {name: environ[name] for name in self.values if name in environ}
        return {n: v for n, v in values.items() if not is_secret(n, v)}


def is_secret(name: str, value: object) -> bool:
    return bool(_SECRET.search(name)) or redact(str(value)) != str(value)


def _digests(names: Collection[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return digests of the variables that are set and matter. A name ending in _ is a prefix."""
    whole, prefixes = set(names), tuple(name for name in names if name.endswith("_"))
    return {
        name: digest_of(value)
        for name, value in environ.items()
        if (name in whole or name.startswith(prefixes) or _TOOL_VARIABLES.fullmatch(name))
        and not _IRRELEVANT.fullmatch(name)
    }


def outside_paths(reads: Reads, at: PathRoots, known: Sequence[Path]) -> set[str]:
    """Return the stored names of what a build has read outside the project and `known` folders.

    The `known` folders are covered by the cache key. Headers in an outside folder are searched for
    includes that lead to further folders.
    """
    names = set()
    pending = list({*filter(os.path.isfile, reads.files), *reads.folders})
    for text in pending:  # grows as it goes
        path = Path(text)
        if path.parent.name == "__pycache__":  # a module, which Python took from its bytecode
            path = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
        is_in_site = any(map(path.is_relative_to, at.sites))
        spellings = (path, Path(os.path.realpath(path)))
        is_known = any(p.is_relative_to(f) for p in spellings for f in (at.project, *known))
        is_staged = path.is_relative_to(at.sites[0])  # though the stage is in a known folder
        if (
            (is_known and not is_staged)
            or path in at.sites
            or _SYSTEM_FOLDER.fullmatch(text)
            or not path.exists()
        ):
            continue
        names.add(at.name_of(path))
        if path.is_dir():
            headers = itertools.islice(files_under(path, [at.project]), _MOST_FILES)
            further = (f for f in outside_includes(headers) if not f.is_relative_to(path))
            pending += set(map(str, further)).difference(pending)
        if at.has_neighbours and not is_in_site and path != _CPU:
            # The build may have used an absolute or a relative path, so both are checked.
            names.add(f"beside:{os.path.relpath(path, at.project)}")
    return names
