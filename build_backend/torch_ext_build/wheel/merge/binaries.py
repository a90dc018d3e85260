"""Decides which binaries are stored for each build, and gives each build's copies their names."""

from __future__ import annotations

import filecmp
import posixpath
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._util.errors import BuildError
from ...elf.contents import Binaries, module_name
from ...elf.editor import rename_needed
from ...elf.reader import ElfError, SharedObject
from ..files import SHARED_OBJECT, is_binary
from ..merged import stored_name
from .builds import DATA, Build, with_file_of


def binaries_of(build: Build) -> Binaries:
    """Return a build's shared objects, or raise BuildError if one is damaged."""
    files = {name: path for name, path in build.files.items() if SHARED_OBJECT.fullmatch(name)}
    for name, path in files.items():
        try:
            if is_binary(path):
                SharedObject(path).verify()
        except ElfError as error:
            raise BuildError(f"{name} in {build.wheel} is {error}. Build it again.") from None
    return Binaries(files)


def is_same_in(builds: Sequence[Build], name: str) -> bool:
    """Whether every build has this file, with the same bytes."""
    paths = [build.files.get(name) for build in builds]
    return all(path and filecmp.cmp(paths[0] or path, path, shallow=False) for path in paths)


def varying_binaries(builds: Sequence[Build]) -> set[str]:
    """Return the binaries that use torch or differ, and those that link one of them."""
    varying: set[str] = set()
    needs: dict[str, set[str]] = {}
    for binaries in map(binaries_of, builds):
        varying |= set(filter(binaries.uses_torch, binaries.objects))
        for name, binary in binaries.objects.items():
            needs[name] = {*needs.get(name, ()), *map(posixpath.basename, binary.needed)}
    varying |= {name for name in needs.keys() - varying if not is_same_in(builds, name)}
    files: set[str] = set()
    while files != (files := set(map(posixpath.basename, varying))):
        varying |= {name for name, needed in needs.items() if needed & files}
    return varying


def check_mergeable(build: Build, varying: set[str], *, by_path: bool) -> None:
    """Raise BuildError for a varying binary whose loading the loader could not redirect.

    It redirects only what Python opens, and what other binaries link. `by_path` says that some
    Python file opens binaries by path.
    """
    binaries = binaries_of(build)
    others = Binaries({n: path for n, path in build.files.items() if n not in binaries.objects})
    openers, dependents = _openers(binaries), _dependents(binaries)
    for name in sorted(varying.intersection(build.files)):
        file, why = posixpath.basename(name), None
        if name.startswith(DATA):
            why = "it is installed outside site-packages"
        elif name not in binaries.objects:
            why = "it is a binary in one build and not in another"
        elif program := next(iter(others.users.get(file, ())), None):
            why = f"the program {program} links it, and only Python's loading is redirected"
        elif opener := openers.get(file):
            why = f"{opener} may open it by name, and only Python's own loading is redirected"
        elif not (by_path or binaries.is_module(name) or name in dependents):
            why = "it is no module, no binary finds it by a RUNPATH, and no Python file loads one"
        if why:
            raise BuildError(f"cannot serve {name} of {build.wheel}: {why}.")


def check_module_names(varying: set[str]) -> None:
    """Raise BuildError if the builds have different file names for one module."""
    modules = Counter(
        module_name(name) for name in varying if re.search(r"\.(cpython-|abi3)", name)
    )
    modules.update(module_name(name) for name in varying if re.search(r"(^|/)[^./]+\.so$", name))
    if twice := sorted(name for name, count in modules.items() if count > 1):
        raise BuildError(f"cannot serve {twice[0]}: the builds name its file in different ways.")


def store(build: Build, varying: set[str], number: int, folder: Path) -> dict[str, Path]:
    """Copy a build's varying binaries under their numbered names, and return the copies by name.

    Their DT_NEEDED entries are changed to name each other's copies.
    """
    dependents, copies = _dependents(binaries_of(build)), {}
    renames: dict[str, dict[str, str]] = {name: {} for name in sorted(varying & build.files.keys())}
    for library in renames:
        for user, needed in dependents.get(library, ()):
            renames[user][needed] = with_file_of(needed, stored_name(library, number))
    for name, names in renames.items():
        (copy := folder / stored_name(name, number)).parent.mkdir(parents=True, exist_ok=True)
        copies[name] = shutil.copyfile(build.files[name], copy)
        if not rename_needed(SharedObject(copy), names):
            raise BuildError(
                f"cannot serve {name} of {build.wheel}: the name of a library that it links "
                f"({', '.join(names)}) is also part of another name. Rename that library."
            )
    return copies


def linked_in(build: Build) -> set[str]:
    """Return the binaries that are there only for others to link."""
    binaries = binaries_of(build)
    return {name for name in _dependents(binaries) if not binaries.is_module(name)}


def _openers(binaries: Binaries) -> dict[str, str]:
    """Return, for a file name, a binary that holds it as a C string and so may dlopen it."""
    return {
        file: name
        for name, binary in binaries.objects.items()
        for file in {*binary.library_names()}
        - {*map(posixpath.basename, (name, *binary.needed)), binary.soname}
    }


def _dependents(binaries: Binaries) -> dict[str, list[tuple[str, str]]]:
    """Return for each library the binaries that link that very file, with their DT_NEEDED for it.

    A binary that relies on the library being loaded already is left out, and keeps its SONAME.
    """
    found: dict[str, list[tuple[str, str]]] = {}
    files = set(map(posixpath.basename, binaries.objects))
    for user, binary in binaries.objects.items():
        for needed in (each for each in binary.needed if posixpath.basename(each) in files):
            for library in binaries.objects.keys() & _search_paths(binaries, user, needed):
                found.setdefault(library, []).append((user, needed))
    return found


def _search_paths(binaries: Binaries, user: str, needed: str) -> Iterator[str]:
    """Yield the paths in the wheel at which ld.so would look for a library that `user` needs."""
    own = binaries.objects[user]
    paths = [(user, needed if "/" in needed else f"{e}/{needed}") for e in own.runpath or [""]]
    loaders = [user] if own.has_rpath else []
    for loaded in loaders:  # grows as it goes: a DT_RPATH also serves the libraries below
        for name in binaries.users.get(posixpath.basename(loaded), ()):
            if name not in loaders:
                binary = binaries.objects[name]
                loaders.append(name)
                paths += [(name, f"{e}/{needed}") for e in binary.runpath if binary.has_rpath]
    for origin, path in paths:
        if found := re.fullmatch(r"\$\{?ORIGIN\}?(/.*)", path):
            yield posixpath.normpath(f"{posixpath.dirname(origin) or '.'}{found[1]}")
