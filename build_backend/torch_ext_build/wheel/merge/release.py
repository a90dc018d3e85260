"""What all builds of a merged wheel must agree on: the release, its requirements and its tags."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ...spec.kernels import with_label
from ..stamp import kernels_in
from .builds import INFO, Build

# What projects put into a local label, as in 2.1.2+pt28cu128 and 2.8.3+cu12torch2.8cxx11abiTRUE.
_TORCH_LABEL = re.compile(
    r"(?i)(^|\.)(((torch|pt|cu|cuda|rocm)\d|cpu|cxx11abi(true|false))[.\d]*)+$"
)
_NEEDS_TORCH = r"torch(?![\w.-])[^;\n]*"  # up to its marker
_OLD_MANYLINUX = {"1": 5, "2010": 12, "2014": 17}
_PLATFORM = re.compile(r"(linux|manylinux(\d+)|(many|musl)linux_\d+_(\d+))_(\w+)")


@dataclass(frozen=True)
class Release:
    name: str  # as file names spell it
    version: str
    metadata: bytes
    tags: list[str]
    kernels: str

    @property
    def wheel_name(self) -> str:
        parts = zip(*(tag.split("-") for tag in self.tags), strict=True)
        tag = "-".join(".".join(sorted(set(part))) for part in parts)
        name = f"{self.name}-{self.version}-{tag}.whl"
        return with_label(name, self.kernels) if self.kernels else name


def common_release(builds: Sequence[Build]) -> Release:
    """Return the merged wheel's name, version, metadata and tags, or raise if the builds differ."""

    def field(name: str) -> Callable[[Build], object]:
        return lambda build: build.metadata.get(name, "")

    _require_same(
        builds, "project", lambda build: canonicalize_name(build.metadata.get("Name", ""))
    )
    versions = {str(build.metadata.get("Version", "")) for build in builds}
    if len(versions) > 1:
        _require_same(
            builds, "version", lambda build: _without_label(build.metadata.get("Version", ""))
        )
    _require_same(builds, "Requires-Python", field("Requires-Python"))
    _require_same(
        builds, "choice of kernels", lambda b: kernels_in(b.stamp) or "all", "Build them alike."
    )
    _require_same_requirements(builds)
    first = builds[0]
    name = canonicalize_name(first.metadata.get("Name", "")).replace("-", "_")
    version = _without_label(min(versions))
    if not (re.fullmatch(r"\w+", name, re.A) and re.fullmatch(r"[\w.+!]+", version, re.A)):
        raise BuildError(f"{first.wheel} has no valid name and version. Build it again.")
    head, gap, body = first.files[f"{INFO}METADATA"].read_bytes().partition(b"\n\n")
    head = re.sub(rb"(?m)^Version: .*", f"Version: {version}".encode(), head)
    if len({tuple(_requirements(build)) for build in builds}) > 1:
        # A pin to one build's torch would make pip replace the torch of all the others.
        pin = f"(?im)^Requires-Dist: {_NEEDS_TORCH}".encode()
        head = re.sub(pin, b"Requires-Dist: torch", head)
    return Release(name, version, head + gap + body, _common_tags(builds), kernels_in(first.stamp))


def _require_same(
    builds: Sequence[Build], what: str, value: Callable[[Build], object], cure: str = ""
) -> None:
    """Raise BuildError unless `value` is the same for all builds."""
    for other in builds:
        if value(other) != value(builds[0]):
            raise BuildError(
                f"the {what} differs: {value(builds[0])} in {builds[0].wheel}, and {value(other)} "
                f"in {other.wheel}. {cure or 'Merge only builds of one release.'}"
            )


def _without_label(version: str) -> str:
    """Return a version without the part of its local label that names a torch or a CUDA."""
    public, plus, label = version.partition("+")
    return f"{public}{plus}{_TORCH_LABEL.sub('', label)}".rstrip("+")


def _requirements(build: Build) -> list[str]:
    texts = build.metadata.get_all("Requires-Dist", [])
    return sorted(re.sub(r"""[\s()"']""", "", text) for text in texts)


def _require_same_requirements(builds: Sequence[Build]) -> None:
    each = [{re.sub(f"(?i)^{_NEEDS_TORCH}", "torch", t) for t in _requirements(b)} for b in builds]
    for build, own in zip(builds, each, strict=True):
        if extra := sorted(own - set.intersection(*each)):
            raise BuildError(
                f"{build} requires {extra[0]}, and not every build does. A wheel has one list of "
                "requirements, so merge only the builds that share theirs."
            )


def _common_tags(builds: Sequence[Build]) -> list[str]:
    """Return the tags of the build that needs the newest C library."""
    for build in builds:
        if not build.tags or not all(re.fullmatch(r"\w+-\w+-[\w.]+", t, re.A) for t in build.tags):
            raise BuildError(f"{build.wheel} has no valid tags. Build it again.")
    apart = "pip chooses among those itself, so merge the builds for each apart."
    _require_same(
        builds, "Python", lambda b: " ".join(sorted({t.rpartition("-")[0] for t in b.tags})), apart
    )
    _require_same(builds, "machine", lambda build: _platform(build)[0], apart)
    return sorted(max(builds, key=lambda build: (_platform(build)[1], sorted(build.tags))).tags)


def _platform(build: Build) -> tuple[str, float]:
    """Return a build's machine, and the minor version of the oldest C library that it runs on."""
    found = []
    for name in (tag.rpartition("-")[2] for tag in build.tags):
        if parts := _PLATFORM.fullmatch(name):
            minor = int(parts[4]) if parts[4] else _OLD_MANYLINUX.get(parts[2], math.inf)
            found.append((parts[5] + " with musl" * (parts[3] == "musl"), minor))
    return min(found, default=(build.tags[0].rpartition("-")[2], 0))
