"""Writes the merged wheel. Its bytes depend on the builds alone, and not on their order."""

from __future__ import annotations

import itertools
import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import scratch_folder
from ..._util.log import log
from ...payload import (
    GUARD_NAME,
    HOOK_NAME,
    LOADER_PREFIX,
    hook_source,
    loader_source,
    merged_guard_source,
)
from ...payload.variant_loader import label_of
from ..archive import NewWheel
from ..merged import MERGED_FORMAT, MOST_VARIANTS, placeholder, stored_name
from . import binaries
from .builds import DATA, INFO, Build, builds_in
from .python_files import PythonFiles, with_loader_import
from .release import Release, common_release


def merge(wheels: Sequence[Path], output: Path) -> Path:
    """Join the wheels into one in the folder `output`, and return it."""
    _check_count(len(wheels))
    with scratch_folder() as scratch:
        unpacked = (builds_in(wheel, scratch / f"in{n}") for n, wheel in enumerate(wheels))
        builds = sorted(itertools.chain(*unpacked), key=lambda build: build.key)
        release = common_release(builds)
        _check_count(len(builds))
        _check_distinct(builds)
        result = output / release.wheel_name
        new = NewWheel(scratch / "out", f"{release.name}-{release.version}")
        _Merger(builds, release, new, scratch).fill()
        if result.exists() and any(result.samefile(b.wheel) for b in builds if b.is_alone):
            raise BuildError(f"the result would replace {result}. Name another folder with -o.")
        output.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output) as staging:
            new.pack(staging / result.name)
            (staging / result.name).replace(result)
    log("merged the builds for:" + "".join(f"\n  {label_of(build.stamp)}" for build in builds))
    return result


def _check_count(count: int) -> None:
    if count > MOST_VARIANTS:
        raise BuildError(f"a wheel holds at most {MOST_VARIANTS} builds, and these are {count}.")


def _check_distinct(builds: Sequence[Build]) -> None:
    """Raise BuildError if the loader could not tell two of the sorted builds apart."""
    for one, other in itertools.pairwise(builds):
        if one.key == other.key:
            archs = {tuple(build.stamp["cuda"]["archs"]) for build in (one, other)}
            cure = "Build one for all the GPUs" if len(archs) > 1 else "Leave one out"
            raise BuildError(f"{one} and {other} are builds for the same torches. {cure}.")


class _Merger:
    def __init__(self, builds: list[Build], release: Release, new: NewWheel, scratch: Path) -> None:
        self._builds, self._release, self._new, self._scratch = builds, release, new, scratch
        self._loader = LOADER_PREFIX + release.name
        self._python = PythonFiles(builds)
        self._varying = binaries.varying_binaries(builds)

    def fill(self) -> None:
        """Check that the builds can be merged, and add every file to the new wheel."""
        builds, python, varying = self._builds, self._python, self._varying
        having = {name: [build for build in builds if name in build.files] for name in varying}
        partial = {name for name in varying if len(having[name]) < len(builds)}
        linked = {
            name
            for build in builds
            for name in binaries.linked_in(build) & varying
            if having[name][0] is build
        }
        binaries.check_module_names(varying)
        for build in builds:
            binaries.check_mergeable(build, varying, by_path=bool(python.openers))
        python.check_mergeable(partial - linked)
        # A linked library that some builds lack gets no placeholder: they must find the system's.
        self._add_loader(
            sorted(varying - (partial & linked)), linked, some_lack=bool(partial - linked)
        )
        self._add_shared(python.entry_points(varying))
        self._add_variants()
        self._add_guards()
        self._add(f"{INFO}METADATA", self._release.metadata)
        header = "Wheel-Version: 1.0\nGenerator: torch-ext-build merge\nRoot-Is-Purelib: false\n"
        self._add(
            f"{INFO}WHEEL", (header + "".join(f"Tag: {t}\n" for t in self._release.tags)).encode()
        )

    def _add(self, name: str, content: bytes | Path, *, executable: bool = False) -> None:
        name = self._new.prefix + name if name.startswith((INFO, DATA)) else name
        self._new.add(name, content, executable=executable)

    def _add_loader(self, names: list[str], linked: set[str], *, some_lack: bool) -> None:
        """Add the placeholders, the loader and, if nothing else would import it in time, a .pth."""
        for name in names:
            self._add(name, placeholder(name, f"{self._loader}.json"))
        at_startup = any(self._python.needs_startup_hook(n) for n in names if n not in linked)
        if at_startup:
            self._add(f"{self._loader}.pth", f"import {self._loader}\n".encode())
        self._add(f"{self._loader}.py", loader_source(names, some_lack=some_lack))

    def _add_shared(self, entry_points: set[str]) -> None:
        """Add the files that all builds share, or raise BuildError if one differs."""
        builds = [self._with_loader(build, entry_points) for build in self._builds]
        for name in sorted({name for build in builds for name in build.files} - self._varying):
            first = next(build for build in builds if name in build.files)
            # The packaging tools' own files vary with their versions.
            is_tools = name.startswith(INFO) and name != f"{INFO}entry_points.txt"
            if not (is_tools or name in self._python.shims or binaries.is_same_in(builds, name)):
                raise _difference(builds, first, name)
            self._add(name, first.files[name], executable=name in first.executables)

    def _with_loader(self, build: Build, entry_points: set[str]) -> Build:
        """Return a build whose entry points import the loader first."""
        changed = {}
        for name in entry_points & build.files.keys():
            changed[name] = self._scratch / f"entry{self._builds.index(build)}" / name
            changed[name].parent.mkdir(parents=True, exist_ok=True)
            source = build.files[name].read_bytes()
            changed[name].write_bytes(with_loader_import(name, source, self._loader))
        return replace(build, files=build.files | changed)

    def _add_variants(self) -> None:
        """Add each build's own binaries, and the manifest that lists them."""
        variants = []
        for number, build in enumerate(self._builds, 1):
            copies = binaries.store(build, self._varying, number, self._scratch / "stored")
            files = {name: stored_name(name, number) for name in copies}
            for name, copy in copies.items():
                if any(files[name] in other.files for other in self._builds):
                    raise BuildError(f"cannot serve {name}: the name {files[name]} is taken.")
                self._add(files[name], copy, executable=name in build.executables)
            variants.append({"stamp": build.stamp, "stamps": build.stamps, "files": files})
        project = self._builds[0].metadata["Name"]
        manifest = {"format": MERGED_FORMAT, "project": project, "variants": variants}
        self._add(f"{self._loader}.json", json.dumps(manifest, indent=1, sort_keys=True).encode())

    def _add_guards(self) -> None:
        for folder in {folder for build in self._builds for folder in build.guards}:
            self._add(posixpath.join(folder, GUARD_NAME), merged_guard_source(self._loader, folder))
        hooks: Sequence[Mapping[str, list[str]]] = [build.hooks for build in self._builds]
        for folder in {folder for each in hooks for folder in each}:
            modules = sorted({module for each in hooks for module in each.get(folder, ())})
            self._add(posixpath.join(folder, HOOK_NAME), hook_source(modules))


def _difference(builds: Sequence[Build], first: Build, name: str) -> BuildError:
    other = next(build for build in builds if not binaries.is_same_in([first, build], name))
    how = "differs between" if name in other.files else "is in only one of"
    return BuildError(
        f"{name} {how} {first} and {other}. A merged wheel has one copy of all but its binaries, "
        "so build them from one source, and write nothing of the build's torch into that file."
    )
