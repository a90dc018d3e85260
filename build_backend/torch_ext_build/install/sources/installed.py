"""The distributions in the target, where each came from, and how `install` has built it."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.files import digest_of
from ...payload.guard import STAMP_NAME
from ...wheel.files import SHARED_OBJECT, folder_binaries, is_binary
from ...wheel.merged import Manifest, ManifestError, manifest_of
from ...wheel.stamp import DAMAGED
from .overrides import Overrides
from .receipt import RECEIPT_NAME, Receipt, Recipe
from .source import Source, sources_of


@dataclass(frozen=True)
class Installed:
    """One installed distribution."""

    info: Path  # its dist-info or egg-info
    overrides: Overrides = field(default_factory=Overrides, compare=False)

    @cached_property
    def _files(self) -> PathDistribution:
        return PathDistribution(self.info)

    @cached_property
    def name(self) -> str:
        stem = self.info.name.removesuffix(self.info.suffix)
        return canonicalize_name(stem.partition("-")[0])

    @cached_property
    def version(self) -> str:
        return str(self._files.version) if self.text("METADATA") or self.text("PKG-INFO") else ""

    def text(self, name: str) -> str:
        try:
            return self._files.read_text(name) or ""
        except (OSError, ValueError):
            return ""

    @cached_property
    def requirements(self) -> list[Requirement]:
        declared = self._files.requires if self.version else None
        return self.overrides.applied(self.name, self.version, declared or [])

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Its direct_url.json, which a package from an index lacks."""
        with contextlib.suppress(ValueError):
            found = json.loads(self.text("direct_url.json"))
            if isinstance(found, dict) and isinstance(found.get("url"), str):
                return found
        return {}

    @property
    def is_editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))

    @property
    def folder(self) -> Path | None:
        """The folder or the archive on this machine from which it came."""
        return Source("", url=origin_url(self.origin)).path

    @cached_property
    def receipt(self) -> Receipt | None:
        return Receipt.parse(self.text(RECEIPT_NAME))

    @cached_property
    def identity(self) -> str:
        """A digest of its version and files, which is the same staged, and in any environment."""
        rows = [row[:2] for row in self._record if any(row[1:2])]
        own = [r for r in rows if not re.match(r"\.\./|[^/]+\.(dist-info|data)/|.*\.pyc$", r[0])]
        return digest_of(self.version, sorted(own))

    @cached_property
    def _record(self) -> list[list[str]]:
        return [row for row in csv.reader(self.text("RECORD").splitlines()) if row]

    @cached_property
    def wheel_command(self) -> dict[str, Any]:
        """The `torch-ext-build wheel` arguments in its stamp, if that command made it."""
        for name in (name for name in self.file_names if os.path.basename(name) == STAMP_NAME):
            with contextlib.suppress(*DAMAGED):
                return dict(json.loads((self.info.parent / name).read_bytes())["wheel_command"])
        for manifest in set(filter(None, map(manifest_of, self.binaries.values()))):
            with contextlib.suppress(ManifestError, LookupError, TypeError):
                return dict(Manifest.read(manifest).variants[-1]["stamp"]["wheel_command"])
        return {}

    @property
    def recipe(self) -> Recipe:
        if self.receipt:
            return self.receipt.recipe
        command = self.wheel_command
        return Recipe(command.get("settings", {}), kernels=command.get("kernels", ""))

    @cached_property
    def file_names(self) -> list[str]:
        """Its files, by their path under site-packages."""
        names = [row[0] for row in self._record]
        legacy = self.text("installed-files.txt").splitlines()
        return names or [os.path.normpath(f"{self.info.name}/{name}") for name in legacy]

    @property
    def lost_binary(self) -> str | None:
        """The name of a binary that is missing, as after `git clean` in an editable's folder."""
        folder, names = self.info.parent, [name for name in self.file_names if name.endswith(".so")]
        if self.receipt and self.receipt.modules and self.folder:
            folder, names = self.folder, list(self.receipt.modules)
        return next((name for name in names if not os.path.lexists(folder / name)), None)

    @cached_property
    def binaries(self) -> dict[str, Path]:
        names = (name for name in self.file_names if ".so" in name)
        paths = {name: self.info.parent / name for name in filter(SHARED_OBJECT.fullmatch, names)}
        found = {name: path for name, path in paths.items() if is_binary(path)}
        folder = self.folder if self.is_editable else None
        return found if found or not folder else folder_binaries(folder, importable_only=True)


def origin_url(origin: Mapping[str, Any]) -> str:
    """Return a direct_url.json as a pip URL, with a repository pinned to its commit."""
    url = str(origin.get("url", ""))
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else url


def installed_in(
    folders: Iterable[Path], overrides: Overrides | None = None
) -> dict[str, Installed]:
    """Return the distributions by name. Of two with one name, Python takes the first."""
    found: dict[str, Installed] = {}
    for folder in folders:
        for info in [*sorted(folder.glob("*.dist-info")), *sorted(folder.glob("*.egg-info"))]:
            each = Installed(info, overrides or Overrides())
            found.setdefault(each.name, each)
    return found


def needed_by(installed: Mapping[str, Installed], sources: Iterable[Source]) -> list[Source]:
    """Return the sources, and what the installed ones among them need in turn, except for torch."""
    found, seen = list(sources), {("torch", "")}
    for source in found:  # grows as it goes
        for extra in ("", *source.extra_names):
            if source.name in installed and (source.name, extra) not in seen:
                seen.add((source.name, extra))
                found += sources_of(installed[source.name].requirements, [extra])
    return found
