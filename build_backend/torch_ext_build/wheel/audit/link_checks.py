"""Checks whether ld.so would load a binary: its libraries, their versions, and every symbol."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ..._util.errors import pip_install
from ...elf.contents import CUDA_LIBRARY
from ...elf.reader import SharedObject
from ...elf.symbols import TORCH_LIBRARY, demangle, torch_symbols
from ...payload.fit import numbers
from ...spec.facts import Interpreter, Torch
from ..files import installed_binaries
from ..merged import with_builds_for
from .findings import Finding
from .linker import Linker, Load
from .package import Libraries, Package
from .providers import DRIVER, system_package_with, wheel_with

_NEWER_CXX = (
    "Update it (conda install -c conda-forge libstdcxx-ng), or rebuild with an older compiler."
)
_CURES = {
    "GLIBCXX": _NEWER_CXX,
    "CXXABI": _NEWER_CXX,
    "GLIBC": "Rebuild it on this system, or on an older one.",
}
_NEWER_LIBRARY = "Update that library, or rebuild with this one."


class LinkChecker:
    def __init__(self, python: Interpreter, torch: Torch) -> None:
        self._python, self._torch = python, torch
        # Libraries that some checked binary loads. They need not be able to load alone.
        self.loaded_by_others: set[Path] = set()
        self.linker = Linker(python, torch, lambda name: self._installed.named(name))

    def findings(self, path: Path, package: Package) -> list[Finding]:
        """Return the reasons why a binary would fail to load, or would load only in some cases."""

        def anywhere(name: str) -> Path | None:
            of_torch = self._torch.lib_dir / name
            if "/" not in name and of_torch.is_file():
                return of_torch
            return package.libraries.named(name) or self._installed.named(name)

        load = self.linker.load(path, anywhere, package.root if package.is_wheel else None)
        try:
            found = [
                *(_damaged(library, error) for library, error in load.damaged.items()),
                *self._absent(load, package),
                *self._unreachable(load, package),
                *_versions(load),
            ]
            if not any(finding.fatal for finding in found):
                found += self._symbols(load, package)
            if not found:
                self.loaded_by_others.update(each.path.resolve() for each in load.new[1:])
            return found
        finally:
            self.linker.forget(load)

    @cached_property
    def _installed(self) -> Libraries:
        return Libraries(with_builds_for(self._torch, installed_binaries(self._python)).items())

    @cached_property
    def _loaded_by_torch(self) -> set[str]:
        """NVIDIA's libraries that torch opens by name, besides those that it links."""
        text = (self._torch.root / "__init__.py").read_text(encoding="utf-8", errors="replace")
        is_always = "/proc/self/maps" in text  # an older torch does so only after a failure
        return set(re.findall(r"[\"'](lib[\w-]+)\.so\.", text)) if is_always else set()

    def _absent(self, load: Load, package: Package) -> Iterator[Finding]:
        """Yield findings for libraries that exist nowhere, with the package that provides each."""
        by_provider: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
        for name in load.absent:
            if DRIVER.match(name):
                message = f"it loads only where NVIDIA's driver is installed, for {name}."
                yield Finding("library", message, (name,), fatal=False)
            else:
                wheel = wheel_with(name, self._torch.cuda_major)
                by_provider[wheel, system_package_with(name)].append(name)
        for (wheel, system), names in by_provider.items():
            cure = "Install it, or name its folder in LD_LIBRARY_PATH."
            pending = [] if system else [n for n in package.not_installed if wheel in (None, n)]
            if pending:
                cure = f"It may come with {', '.join(pending)}, which the wheel requires."
            elif wheel:
                cure = f"{wheel} has it: {pip_install(wheel, python=self._python.executable)}"
            elif system:
                cure = f"It comes with {system}, in the release that has this very name."
            message = f"it needs {names[0]}, which the loader does not find. {cure}"
            yield Finding("library", message, tuple(names), fatal=not pending)

    def _unreachable(self, load: Load, package: Package) -> Iterator[Finding]:
        """Yield findings for libraries that are installed where ld.so does not search.

        It is only a warning if some Python code may load the library first.
        """
        for name, path in load.unreachable.items():
            is_own = path == package.libraries.named(name)
            if name.partition(".so")[0] in self._loaded_by_torch:
                continue
            if is_own and package.loads(name):
                continue
            # Importing another package may load its library. NVIDIA's wheels have no such code.
            has_no_loader = is_own or "nvidia" in path.parts or path.parent == self._torch.lib_dir
            place = path.relative_to(package.root) if is_own and package.is_wheel else path
            yield Finding(
                "library",
                f"it needs {name}, and the loader does not look in {place.parent}. It loads only "
                "after that library, or with that folder in its RUNPATH or in LD_LIBRARY_PATH.",
                (name,),
                fatal=has_no_loader and not package.loads_libraries,
            )

    def _symbols(self, load: Load, package: Package) -> Iterator[Finding]:
        """Yield findings for undefined symbols, in the binary and in the libraries it loads."""
        for binary in (each for each in load.new if not self.linker.is_system_library(each)):
            who = "it" if binary is load.scope[0] else f"its library {binary.path.name}"
            missing = _undefined(binary.required, [self.linker.program, *load.scope])
            missing = _undefined(missing, self.linker.global_scope)
            by_library: dict[str, set[str]] = defaultdict(set)
            for symbol in missing:
                version = binary.version_of(symbol)
                by_library[version.library if version else _by_prefix(symbol, binary)].add(symbol)
            for name, symbols in by_library.items():
                if library := load.by_name.get(name):
                    message = f"{who} needs symbols that {library.path} lacks. {_NEWER_LIBRARY}"
                    yield _symbol_finding(
                        "cuda" if CUDA_LIBRARY.match(name) else "version", message, symbols
                    )
            if not load.absent and (unbound := by_library[""]):  # or they may be that library's
                yield from self._unversioned(who, unbound, binary, package)

    def _unversioned(
        self, who: str, symbols: set[str], binary: SharedObject, package: Package
    ) -> Iterator[Finding]:
        """Yield findings for undefined symbols that have no version to name their library.

        The likely owners are tried in turn: Python, the package's own preloaded libraries, torch,
        and then any installed library.
        """
        if python_symbols := {symbol for symbol in symbols if re.match("_?Py[A-Z_]", symbol)}:
            message = f"{who} needs symbols that this Python lacks. Rebuild it for this Python."
            yield _symbol_finding("python", message, python_symbols)
            return
        if package.loads_libraries:
            symbols = symbols.difference(*package.libraries.defining(symbols).values())
        torchs = (path for path in self._torch.lib_dir.iterdir() if TORCH_LIBRARY.match(path.name))
        for path, found in Libraries((p.name, p) for p in torchs).defining(symbols).items():
            yield _symbol_finding(
                "symbol", f"{who} uses {path.name} and does not link it. Link it.", found
            )
            symbols -= found
        if of_torch := symbols & torch_symbols(binary.required, binary.needed):
            lacks = f"torch {self._torch.version} lacks. Rebuild it for this torch."
            yield _symbol_finding("torch-version", f"{who} needs symbols that {lacks}", of_torch)
            return
        # An unlinked library that defines them helps only if some Python code preloads it.
        for path, found in self._installed.defining(symbols).items() if symbols else ():
            message = f"{who} does not link {path}, and loads only after it, with RTLD_GLOBAL."
            is_opened = package.loads_libraries or not path.is_relative_to(package.root)
            yield _symbol_finding("symbol", message, found, fatal=not is_opened)
            symbols -= found
        if symbols:
            cure = "A source file or a library is missing from its link."
            if package.not_installed:
                cure = f"They may come with {', '.join(package.not_installed)}, which it requires."
            message = f"{who} needs symbols that no library here defines. {cure}"
            yield _symbol_finding("symbol", message, symbols, fatal=not package.not_installed)


def _by_prefix(symbol: str, binary: SharedObject) -> str:
    """Return the linked library that owns a symbol, for NVIDIA's that have no symbol versions."""
    found = re.match("nccl|nvshmem", symbol)
    return next((n for n in binary.needed if found and n.startswith(f"lib{found[0]}")), "")


def _damaged(library: Path, error: Exception) -> Finding:
    return Finding("unreadable", f"it needs {library}, which is {error}. Install that again.")


def _versions(load: Load) -> Iterator[Finding]:
    """Yield findings for symbol versions, such as GLIBCXX_3.4.30, that a library lacks."""
    lacking: dict[SharedObject, set[str]] = defaultdict(set)
    for binary in load.new:
        for name, version in binary.needed_versions.values():
            library = load.by_name.get(name)
            # Of a library that has no versions at all, ld.so only warns.
            if library and library.defined_versions and version not in library.defined_versions:
                lacking[library].add(version)
    for library, versions in lacking.items():
        wanted = max(versions, key=lambda version: (version.startswith("GLIBC"), numbers(version)))
        family = wanted.rpartition("_")[0]
        alike = (each for each in library.defined_versions if each.rpartition("_")[0] == family)
        newest = max(alike, key=numbers, default="none of its kind")
        message = f"it needs {wanted}, and the target loads {library.path}, which has {newest}."
        cure = _CURES.get(family, _NEWER_LIBRARY)
        yield Finding("version", f"{message} {cure}", tuple(sorted(versions, key=numbers)))


def _undefined(symbols: Iterable[str], scope: Iterable[SharedObject]) -> set[str]:
    left = set(symbols)
    for library in scope:
        if not left:
            break
        left -= library.defined
    return left


def _symbol_finding(cause: str, message: str, symbols: set[str], *, fatal: bool = True) -> Finding:
    return Finding(cause, message, tuple(sorted(set(map(demangle, symbols)))), fatal)
