"""What an install command demands of torch, and whether an installed torch meets that."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version

from .torch import installed_version


@dataclass(frozen=True)
class InstalledTorch:
    """An installed torch, as an installer would compare it with a requirement."""

    # torch.__version__, then the version that installers see, which may lack the local label.
    versions: tuple[Version, ...]
    url: str | None
    complete: bool  # installers write RECORD last

    @classmethod
    def at(cls, root: Path) -> InstalledTorch:
        texts, url, complete = [installed_version(root)], None, False
        for found in importlib.metadata.distributions(name="torch", path=[str(root.parent)]):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                texts.append(found.version)
                complete = found.read_text("RECORD") is not None
                url = json.loads(found.read_text("direct_url.json") or "{}").get("url")
        versions = (parse_version(text) for text in texts)
        return cls(tuple(filter(None, versions)), url, complete)


@dataclass(frozen=True)
class Pin:
    """One requirement on torch: a version range, one exact build, or a URL."""

    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    version: Version | None = None  # unlike ==2.8.0, this does not match 2.8.0+cpu
    url: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, requirement: Requirement) -> Pin:
        if requirement.url:
            return cls(version=wheel_version(requirement.url), url=requirement.url)
        return cls(requirement.specifier)

    def accepts(self, torch: InstalledTorch) -> bool:
        if self.version:
            return self.version in torch.versions
        if self.url:
            return torch.url is not None and _location(torch.url) == _location(self.url)
        matches = (self.specifier.contains(v, prereleases=True) for v in torch.versions)
        return not torch.versions or any(matches)

    @property
    def requirement(self) -> str:
        """The text for an installer. It may hold credentials, so messages use str()."""
        return f"torch @ {self.url}" if self.url else str(self)

    def __str__(self) -> str:
        if self.version:
            return f"torch=={self.version}"
        return "torch from a URL" if self.url else f"torch{self.specifier}"


@dataclass(frozen=True)
class Pins:
    """All of a command's requirements on torch."""

    named: Sequence[Pin] = ()  # the command installs torch itself
    constraints: Sequence[Pin] = ()  # these count only if something needs torch
    overrides: Sequence[Pin] | None = None  # replace every requirement; empty leaves torch out
    locked: Sequence[Pin] = ()  # a lock file's torches for this machine, of which one is installed

    def limits(self, dependencies: Iterable[Requirement]) -> list[Pin]:
        """Return the pins that torch must meet, given the project's requirements on it."""
        if self.overrides is None:
            return [*map(Pin.of, dependencies), *self.named, *self.constraints]
        return [*self.overrides, *self.constraints] if self.overrides else []


def merge(pins: Iterable[Pin]) -> Pin:
    """Return one pin that combines these. A URL or an exact version wins over any range."""
    specifier = SpecifierSet()
    for pin in pins:
        if pin.url or pin.version:
            return pin
        specifier &= pin.specifier
    for clause in specifier:
        version = parse_version(clause.version) if clause.operator == "==" else None
        if version and specifier.contains(version, prereleases=True):
            return Pin(SpecifierSet(str(clause)))
    return Pin(specifier)


def parse_version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def file_name(url: str) -> str:
    return unquote(url.partition("#")[0].partition("?")[0]).rpartition("/")[2]


def wheel_version(url: str) -> Version | None:
    """Return the version in the name of a torch wheel, or None for any other file."""
    try:
        name, version, _, _ = parse_wheel_filename(file_name(url))
    except ValueError:
        return None
    return version if name == "torch" else None


def _location(url: str) -> tuple[str | None, str]:
    """Return a URL's host and path, without the credentials and revision that installers drop."""
    parts = urlsplit(url)
    return parts.hostname, unquote(parts.path).partition("@")[0].rstrip("/")
