"""A distribution that pip would install."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.redact import without_credentials
from ...spec.pyproject import requirements_among
from ..outcome import Outcome
from ..sources.installed import origin_url
from ..sources.source import Source, sources_of


@dataclass(frozen=True)
class Candidate:
    """One entry of pip's installation report. Its name and URL identify it."""

    name: str
    url: str  # as pip spells it, with no credentials
    version: str = field(compare=False)
    requirements: Sequence[Requirement] = field(compare=False)
    origin: Mapping[str, Any] = field(compare=False)  # as in direct_url.json
    download_url: str = field(compare=False, repr=False)
    is_direct: bool = field(compare=False)
    is_requested: bool = field(compare=False)

    @classmethod
    def from_report(cls, item: Mapping[str, Any]) -> Candidate:
        """Make a candidate from one item of `pip install --report`."""
        metadata, found = item["metadata"], item["download_info"]
        needed = requirements_among(metadata.get("requires_dist", []))
        origin = {**found, "url": without_credentials(found["url"])}
        return cls(
            canonicalize_name(metadata["name"]),
            origin_url(origin),
            metadata["version"],
            needed,
            origin,
            found["url"],
            item["is_direct"],
            item["requested"],
        )

    @property
    def dependencies(self) -> list[str]:
        """The names of its requirements, whatever their markers say."""
        return [canonicalize_name(requirement.name) for requirement in self.requirements]

    def needs(self, extras: str = "") -> list[Source]:
        """Return the requirements that apply here, with these extras."""
        return sources_of(self.requirements, ["", *extras.strip("[]").split(",")])

    @property
    def is_wheel(self) -> bool:
        return urlsplit(self.url).path.endswith(".whl")

    @property
    def is_pure(self) -> bool:
        return urlsplit(self.url).path.endswith("-any.whl")

    @property
    def sha256(self) -> str:
        return str(self.origin.get("archive_info", {}).get("hashes", {}).get("sha256", ""))

    @property
    def stamp_source(self) -> str:
        """The source as the stamp records it, with no local path."""
        if not self.is_direct:
            return f"{self.name}=={self.version}"
        if self.url.startswith("file:"):
            return "." if "dir_info" in self.origin else os.path.basename(self.origin["url"])
        return self.url

    def outcome(self, result: str, reason: str) -> Outcome:
        source = self.url if self.is_direct else "index"
        return Outcome(self.name, self.version, result, source, reason, origin=self.origin)


def dependency_closure(root: Candidate, candidates: Mapping[str, Candidate]) -> list[str]:
    """Return the names of `root` and of all the candidates that it needs, the nearest first."""
    names = [root.name]
    for name in names:  # grows as it goes
        needed = dict.fromkeys(candidates[name].dependencies)
        names += [other for other in needed if other in candidates and other not in names]
    return names
