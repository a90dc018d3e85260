"""Finds a binary's libraries as ld.so would in the target's Python, once torch is imported."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..._util.run import run
from ...elf.reader import ElfError, SharedObject
from ...spec.facts import Interpreter, Torch
from ..files import is_foreign

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
_ORIGIN = re.compile(r"\$(ORIGIN\b|\{ORIGIN\})")

# Finds a library by name outside ld.so's search path.
Fallback = Callable[[str], Path | None]


@dataclass
class Load:
    """The result of a simulated dlopen of some binaries."""

    scope: list[SharedObject] = field(default_factory=list)  # they and all that they need
    by_name: dict[str, SharedObject] = field(default_factory=dict)
    new: list[SharedObject] = field(default_factory=list)  # those that were not loaded before
    absent: dict[str, SharedObject] = field(default_factory=dict)  # with the first that needs each
    unreachable: dict[str, Path] = field(default_factory=dict)  # only the fallback finds these
    damaged: dict[Path, ElfError] = field(default_factory=dict)


class Linker:
    """A model of ld.so in the target's Python. It reads files, and loads none."""

    def __init__(self, python: Interpreter, torch: Torch, installed: Fallback) -> None:
        self._python, self._torch, self._installed = python, torch, installed
        self._objects: dict[str, SharedObject] = {}
        self.program = self._open(python.loaded[0])
        path = python.environ.get("LD_LIBRARY_PATH", "")
        self._library_path = [entry or "." for entry in re.split("[:;]", path) if path]

    def load(self, path: Path, fallback: Fallback, wheel_root: Path | None = None) -> Load:
        """Simulate a dlopen of `path`. `wheel_root` is a folder that stands for site-packages."""
        return self._resolve([path], self._with_torch.by_name, fallback, wheel_root)

    @cached_property
    def global_scope(self) -> list[SharedObject]:
        """The objects whose symbols are visible to every binary, whether or not it links them."""
        shared = [self._torch.lib_dir / "libtorch_global_deps.so"]
        if self._python.environ.get("TORCH_USE_RTLD_GLOBAL"):
            shared += self._torch_libraries
        with_torch = self._resolve(shared, self._at_start.by_name, self._installed)
        return [*self._at_start.scope, *with_torch.scope]

    def is_system_library(self, binary: SharedObject) -> bool:
        """Whether a library is the system's own, as ld.so's cache lists it."""
        return str(binary.path) in self._cache.get(binary.path.name, ())

    @cached_property
    def _at_start(self) -> Load:
        # ld.so matches a loaded library by its name, and makes no search for it.
        libraries = self._readable(self._python.loaded)
        names = {library.soname or library.path.name: library for library in libraries}
        return Load(scope=libraries, by_name=names)

    @property
    def _torch_libraries(self) -> list[Path]:
        names = ("libtorch_global_deps.so", "libtorch_python.so", "libc10.so")
        return [*(self._torch.lib_dir / name for name in names), *self._torch.root.glob("_C.*so")]

    @cached_property
    def _with_torch(self) -> Load:
        # torch looks for NVIDIA's wheels on all of sys.path.
        return self._resolve(self._torch_libraries, self._at_start.by_name, self._installed)

    def _resolve(
        self,
        paths: Iterable[Path],
        loaded: dict[str, SharedObject],
        fallback: Fallback,
        wheel_root: Path | None = None,
    ) -> Load:
        """Resolve the needed libraries of `paths` breadth first, as ld.so does.

        `loaded` are the libraries already in the process, by name. A library that ld.so would not
        find is looked up with `fallback`, so that its own needs can still be checked.
        """
        load = Load(self._readable(paths), dict(loaded))
        load.by_name |= {each.soname: each for each in load.scope if each.soname}
        inherited: dict[SharedObject, list[str]] = {each: [] for each in load.scope}
        for binary in load.scope:  # grows as it goes, breadth first
            folders = inherited[binary]
            for name in binary.needed:
                if name not in load.by_name and name not in load.absent:
                    candidates = self._candidates(name, binary, folders)
                    places = (self._as_installed(path, wheel_root) for path in candidates)
                    self._find(load, name, binary, places, fallback)
                if (library := load.by_name.get(name)) and library not in inherited:
                    inherited[library] = [*_rpath(binary), *folders]
                    load.scope.append(library)
        before = set(loaded.values())
        load.new = [each for each in load.scope if each not in before]
        return load

    def _find(
        self, load: Load, name: str, user: SharedObject, places: Iterable[Path], fallback: Fallback
    ) -> None:
        """Add the first usable file among `places` to `load`, or record why there is none."""
        path = next((place for place in places if self._is_match(place)), None)
        if path is None and (path := fallback(name)):
            load.unreachable[name] = path
        if path is None:
            load.absent[name] = user
            return
        try:
            load.by_name[name] = library = self._open(path)
            load.by_name.setdefault(library.soname or name, library)
        except ElfError as error:
            load.damaged[path] = error

    def _candidates(self, name: str, user: SharedObject, inherited: list[str]) -> Iterator[str]:
        """Yield the paths that ld.so tries, in the order of ld.so(8)."""
        if "/" in name:
            yield _expanded(name, user)
            return
        if user.has_rpath:
            folders = [*_rpath(user), *inherited, *_rpath(self.program), *self._library_path]
        else:
            folders = [*self._library_path, *(_expanded(entry, user) for entry in user.runpath)]
        yield from (f"{folder}/{name}" for folder in folders)
        yield from self._cache.get(name, ())
        multiarch = self._python.abi.split("-", 2)[-1]
        defaults = (f"/lib/{multiarch}", f"/usr/lib/{multiarch}", *_DEFAULT_FOLDERS)
        yield from (f"{folder}/{name}" for folder in defaults)

    def _as_installed(self, path: str, wheel_root: Path | None) -> Path:
        """Return where a path that starts in an unpacked wheel would lead once it is installed."""
        site = self._python.install_dir
        if site and wheel_root and path.startswith(f"{wheel_root}/") and not os.path.exists(path):
            return Path(os.path.normpath(site / os.path.relpath(path, wheel_root)))
        return Path(path)

    def _is_match(self, path: Path) -> bool:
        """Whether ld.so stops at this file. It skips another machine's, but not a damaged one."""
        try:
            return os.path.isfile(path) and self._open(path).machine == self.program.machine
        except ElfError:
            return not is_foreign(path)

    def _open(self, path: Path) -> SharedObject:
        if (key := os.path.realpath(path)) not in self._objects:
            self._objects[key] = SharedObject(path.absolute())
        return self._objects[key]

    def _readable(self, paths: Iterable[Path]) -> list[SharedObject]:
        found = []
        for path in paths:
            try:
                found.append(self._open(path))
            except ElfError:
                continue
        return found

    def forget(self, load: Load) -> None:
        """Close the files that only this load has needed, as each mapping holds a descriptor."""
        for binary in (each for each in load.new if not self.is_system_library(each)):
            self._objects.pop(os.path.realpath(binary.path), None)

    @cached_property
    def _cache(self) -> dict[str, list[str]]:
        """ld.so's cache, by library name."""
        ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin")
        listing = run([ldconfig, "-p"]).output if ldconfig else ""
        found: dict[str, list[str]] = {}
        for name, path in re.findall(r"^\s+(\S+) \(.*\) => (.+)", listing, re.MULTILINE):
            found.setdefault(name, []).append(path)
        return found


def _rpath(binary: SharedObject) -> list[str]:
    """Return the folders of a DT_RPATH. Unlike a DT_RUNPATH's, they serve its libraries too."""
    return [_expanded(entry, binary) for entry in binary.runpath] if binary.has_rpath else []


def _expanded(entry: str, binary: SharedObject) -> str:
    return _ORIGIN.sub(lambda _: str(binary.path.parent), entry)
