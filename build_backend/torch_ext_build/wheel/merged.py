"""The format of a merged wheel: placeholders, and a manifest of the files that they stand for."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..payload import variant_loader
from ..spec.facts import Torch
from ..spec.variant import identity

MERGED_FORMAT = 1
MOST_VARIANTS = 99
_MARK = b"torch-ext-build placeholder\n"
_EXPLANATION = (
    "This wheel has a build of this file for each of several torches, and Python opens the right\n"
    "one in its place once the module named like the manifest above has been imported.\n"
)


class ManifestError(Exception):
    """A merged wheel's manifest cannot be used."""


@dataclass(frozen=True)
class Manifest:
    path: Path  # in site-packages, to which its file names are relative
    # Each has its `stamp`, the `stamps` of its guards by folder, and its `files`' stored names.
    variants: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Read and validate a manifest. Raises ManifestError."""
        try:
            found = json.loads(path.read_bytes())
            if found["format"] != MERGED_FORMAT:
                raise ManifestError(
                    f"{path.name} has format {found['format']}, and this torch-ext-build reads "
                    f"format {MERGED_FORMAT}. Upgrade torch-ext-build"
                )
            path.with_suffix(".py").stat()  # the loader
            for each in found["variants"]:
                variant_loader.rejections([each], each["stamp"]["torch"])
                variant_loader.label_of(each["stamp"])
                names = [*each["stamps"], *each["files"], *each["files"].values()]
                if any(name.startswith("/") or ".." in name.split("/") for name in names):
                    raise ValueError
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ManifestError(f"{path.name} or its loader is missing or damaged") from None
        return cls(path, found["variants"])

    def best_fit(self, torch: Torch) -> dict[str, Any] | None:
        return variant_loader.best_fit(self.variants, identity(torch))


def stored_name(name: str, number: int) -> str:
    """Return the file name of one build's copy of a binary, such as _C.01 for _C.so.

    The length is unchanged, so that a DT_NEEDED can be edited in place.
    """
    before, _, after = name.rpartition(".so")
    return f"{before}.{number:02}{after}"


def placeholder(name: str, manifest: str) -> bytes:
    """Return the content of the placeholder at `name`, with its relative path to the manifest."""
    relative = posixpath.relpath(f"/{manifest}", posixpath.dirname(f"/{name}"))
    return _MARK + f"{relative}\n{_EXPLANATION}".encode()


def manifest_of(path: Path) -> Path | None:
    """Return the manifest that a file names, if it is a placeholder."""
    try:
        with path.open("rb") as file:
            if file.read(len(_MARK)) != _MARK:
                return None
            relative = os.fsdecode(file.readline(4096).rstrip().replace(b"\0", b""))
    except OSError:
        return None
    return Path(os.path.normpath(path.absolute().parent / relative))


def with_builds_for(torch: Torch, files: Mapping[str, Path]) -> dict[str, Path]:
    """Return `files` with each placeholder replaced by the build's copy that fits `torch`.

    A placeholder stays if no build fits, and is dropped if the build that fits lacks that file.
    """
    found, chosen = {}, {}
    for name, path in files.items():
        if (manifest := manifest_of(path)) and manifest not in chosen:
            try:
                chosen[manifest] = Manifest.read(manifest).best_fit(torch)
            except ManifestError:  # the audit reports it
                chosen[manifest] = None
        if not manifest or not (variant := chosen[manifest]):
            found[name] = path
        elif stored := variant["files"].get(os.path.relpath(path, manifest.parent)):
            found[name] = manifest.parent / stored
    return found
