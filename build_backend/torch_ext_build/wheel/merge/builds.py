"""Reads the builds in a wheel: one in an ordinary wheel, and several in a merged one."""

from __future__ import annotations

import ast
import json
import posixpath
import re
from dataclasses import dataclass, replace
from email.message import Message
from pathlib import Path
from typing import Any

from ..._util.errors import BuildError
from ...elf.editor import rename_needed
from ...elf.reader import ElfError, SharedObject
from ...payload import GUARD_NAME, HOOK_NAME, LOADER_PREFIX
from ...payload.fit import commit_of, incompatibility, is_development, numbers
from ...payload.guard import STAMP_NAME
from ...payload.variant_loader import label_of
from ..archive import UnpackedWheel, read_metadata
from ..merged import Manifest, ManifestError

# These two folders are named after the version, whose local label may differ between builds.
INFO, DATA = ".dist-info/", ".data/"
_NAMED_FOLDER = re.compile(r"^[^/]+(?=\.(dist-info|data)/)")


@dataclass(frozen=True)
class Build:
    """The files and stamps of one build, for one torch."""

    wheel: Path
    files: dict[str, Path]  # by their installed names, without those that `merge` writes itself
    executables: set[str]
    guards: set[str]  # the folders that have one
    hooks: dict[str, list[str]]  # the modules before which each folder's guard runs
    stamps: dict[str, Any]  # by folder
    stamp: dict[str, Any]  # of the whole
    metadata: Message
    tags: list[str]
    is_alone: bool = True  # false if it comes from a merged wheel

    def __str__(self) -> str:
        return f"{self.wheel} for {label_of(self.stamp)}"

    @property
    def key(self) -> tuple[Any, ...]:
        """The facts by which the loader tells builds apart. It is also their sort key."""
        torch, oldest = self.stamp["torch"], self.stamp.get("stable_abi")
        commit = (torch["version"], commit_of(torch)) if is_development(torch) else ()
        tied = () if oldest else (torch["cxx11_abi"], commit)
        cuda = numbers(torch["cuda"])[:1] if self.stamp["cuda"]["enabled"] else []
        hip = (
            numbers(torch["hip"])[:1]
            if self.stamp.get("uses_hip")
            else [0] * bool(torch.get("hip"))
        )
        return numbers(oldest or torch["version"])[:2], tied, cuda, hip


def builds_in(wheel: Path, folder: Path) -> list[Build]:
    """Unpack a wheel into `folder`, and return its builds."""
    if not wheel.is_file():
        raise BuildError(f"{wheel} is not a file. Name the wheels to merge.")
    unpacked = UnpackedWheel(wheel, folder)
    files = {_NAMED_FOLDER.sub("", name): folder / name for name in unpacked.names}
    if not {f"{INFO}METADATA", f"{INFO}WHEEL"} <= files.keys():
        raise BuildError(f"{wheel} is not a wheel: it has no metadata.")
    tags = read_metadata(files[f"{INFO}WHEEL"]).get_all("Tag", [])
    executables = {_NAMED_FOLDER.sub("", name) for name in unpacked.executables}
    try:
        stamps = {
            f: json.loads(path.read_bytes()) for f, path in _pop_files(files, STAMP_NAME).items()
        }
        guards = set(_pop_files(files, GUARD_NAME))
        hooks = {f: _hooked_modules(path) for f, path in _pop_files(files, HOOK_NAME).items()}
        ours = [name for name in files if name.startswith((LOADER_PREFIX, f"{INFO}RECORD"))]
        own = {name: files.pop(name) for name in [*ours, f"{INFO}WHEEL"]}
        build = Build(wheel, files, executables, guards, hooks, stamps, {}, unpacked.metadata, tags)
        if manifests := [path for name, path in own.items() if name.endswith(".json")]:
            return _unmerge(build, Manifest.read(manifests[0]))
        return [replace(build, stamp=_whole_stamp(wheel, list(stamps.values())))]
    except (ManifestError, ElfError) as error:
        raise BuildError(f"{wheel} cannot be merged: {error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
        raise BuildError(f"{wheel} has a damaged stamp, guard or binary. Build it again.") from None


def _pop_files(files: dict[str, Path], file: str) -> dict[str, Path]:
    """Remove the files of one name, and return them by folder."""
    names = [name for name in files if posixpath.basename(name) == file]
    return {posixpath.dirname(name): files.pop(name) for name in names}


def _hooked_modules(hook: Path) -> list[str]:
    """Return the module names in the last line of a `_torch_hook.py`."""
    call = hook.read_bytes().splitlines()[-1].decode()
    return list(ast.literal_eval(call.removeprefix("_install")))


def _whole_stamp(wheel: Path, stamps: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine a wheel's stamps into one, which fits a torch only if all of them do."""
    if not stamps:
        raise BuildError(
            f"{wheel} has no stamp, so its torch is not known. Build it with torch-ext-build wheel."
        )
    for stamp in stamps:
        stamp.setdefault("binaries", {})  # Release 0.1.0 did not list them.
        if incompatibility(stamp, stamps[0]["torch"]) or not isinstance(stamp["binaries"], dict):
            raise BuildError(f"{wheel} has binaries for more than one torch. Build it again.")
    whole: dict[str, Any] = max(stamps, key=lambda s: (s["cuda"]["enabled"], "uses_hip" in s))
    whole = {**whole, "binaries": {}}
    oldest = [stamp.get("stable_abi") for stamp in stamps]
    whole.pop("stable_abi", None)
    return whole | ({"stable_abi": max(oldest, key=numbers)} if all(oldest) else {})


def _unmerge(merged: Build, manifest: Manifest) -> list[Build]:
    """Split a merged wheel into its original builds."""
    varying = {
        name for each in manifest.variants for pair in each["files"].items() for name in pair
    }
    shared = {name: path for name, path in merged.files.items() if name not in varying}
    builds = []
    for variant in manifest.variants:
        own = {name: merged.files[stored] for name, stored in variant["files"].items()}
        before = {posixpath.basename(new): old for old, new in variant["files"].items()}
        for binary in map(SharedObject, own.values()):
            renamed = (name for name in binary.needed if posixpath.basename(name) in before)
            names = {n: with_file_of(n, before[posixpath.basename(n)]) for n in renamed}
            rename_needed(binary, names)
        executables = {n for n, stored in variant["files"].items() if stored in merged.executables}
        builds.append(
            replace(
                merged,
                files=shared | own,
                executables=(merged.executables - varying) | executables,
                stamps=variant["stamps"],
                stamp=variant["stamp"],
                is_alone=False,
            )
        )
    return builds


def with_file_of(path: str, other: str) -> str:
    """Return `path` with the file name of `other`."""
    return posixpath.join(posixpath.dirname(path), posixpath.basename(other))
