"""The compilers for --platform: conda-forge's gcc, with an old glibc and an old libstdc++.

gcc's headers call functions that the old libstdc++ lacks. As in manylinux's own images, those are
linked into the binary from gcc's static library.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .._util.errors import BuildError
from .._util.files import digest_of, restore_files
from .._util.run import prepend, run
from ..spec.manylinux import GLIBC, SYSTEM_LIBRARY

_SUBDIR = {"x86_64": "linux-64"}.get(platform.machine(), f"linux-{platform.machine()}")
# Every nvcc from 12.0 on takes gcc 12.
PACKAGES = (f"gxx_impl_{_SUBDIR} 12.*", f"sysroot_{_SUBDIR} {GLIBC[0]}.{GLIBC[1]}.*")
OLD_LIBSTDCXX = "libstdcxx-ng 7.*"  # has GLIBCXX_3.4.24
_TRIPLET = f"{platform.machine()}-conda-linux-gnu"
_TOOLS = ("gcc", "g++", "cc", "c++")
# The members that may be linked in. Others hold state, such as locales, that must exist only once.
_STATELESS = re.compile(
    r"(lt\d+-)?(cow-)?((w?string|[ios]stream)-inst|fs_(dir|ops|path)|stdexcept|sso_string|istream"
    r"|eh_(ptr|terminate|term_handler|unex_handler)|vterminate|functexcept|snprintf_lite|assert_fail|futex|random|limits"
    r"|fundamental_type_info|floating_(from|to)_chars|memory_resource)\.o"
)
# exception_ptr brings these along. Calls must go to the system's, which has the true handlers.
_OF_HANDLERS = (
    "_ZSt9terminatev",
    "_ZSt10unexpectedv",
    "_ZSt13?et_terminate*",
    "_ZSt14?et_unexpected*",
)
_MULTIARCH = f"{platform.machine()}-linux-gnu"
_HEADER_FOLDERS = ("/usr/local/include", f"/usr/include/{_MULTIARCH}", "/usr/include")
LIBRARY_FOLDERS = ("/usr/local/lib", f"/usr/lib/{_MULTIARCH}", "/usr/lib64", "/usr/lib")
_COMPILER_VARIABLES = {"CC": "gcc", "CXX": "g++"}
OVERRULED = (*_COMPILER_VARIABLES, "CUDAHOSTCXX", "NVCC_CCBIN", "LDSHARED", "LDCXXSHARED")


@dataclass(frozen=True)
class Sysroot:
    """A folder into which conda-forge's packages have been installed."""

    root: Path

    @property
    def libraries(self) -> Path:
        """The folder in which the linker looks first."""
        return self.root / _TRIPLET / "sysroot/usr/lib64"

    @property
    def runtime(self) -> list[Path]:
        """The old system's C and C++ libraries."""
        paths = (*self.libraries.iterdir(), *(self.libraries.parents[1] / "lib64").iterdir())
        return sorted(path for path in paths if SYSTEM_LIBRARY.fullmatch(path.name))

    @cached_property
    def _gcc_folder(self) -> Path:
        return next(self.root.glob(f"lib/gcc/{_TRIPLET}/*/specs")).parent

    def assemble(self, old_libstdcxx: Path) -> None:
        """Make the new compilers link the old libstdc++, and write no path of theirs."""
        shutil.copyfile(old_libstdcxx, self.libraries / "libstdc++.so.6")
        shutil.copyfile(self._gcc_folder / "libstdc++.a", part := self.libraries / "libstdc++new.a")
        members = self._run("ar", "t", part).split()
        self._run("ar", "dsD", part, *(name for name in members if not _STATELESS.fullmatch(name)))
        self._run("objcopy", "-Dw", *(f"--localize-symbol={each}" for each in _OF_HANDLERS), part)
        script = f"INPUT(libstdc++.so.6 {part.name})\n"
        (self.libraries / "libstdc++.so").write_text(script, encoding="ascii")
        # This -L comes before a project's own, which may lead to this machine's libraries.
        specs = os.fsdecode((path := self._gcc_folder / "specs").read_bytes())
        specs = re.sub(r"%\{!static:-rpath [^}]*\}", "", specs) + "\n*link:\n+ -L=/usr/lib64\n\n"
        path.unlink()  # a hard link
        path.write_bytes(os.fsencode(specs))
        restore_files(self.root / "plain", {name: f"../bin/{_TRIPLET}-{name}" for name in _TOOLS})

    def _run(self, tool: str, *arguments: str | Path) -> str:
        result = run([self.root / f"bin/{_TRIPLET}-{tool}", *arguments])
        if not result.ok:
            raise BuildError(f"conda-forge's {tool} does not run here ({result.error_summary})")
        return result.output

    def environ(self, environ: Mapping[str, str], cache: Path) -> dict[str, str]:
        """Return the environment for builds with these compilers.

        They see this machine's other headers and libraries as usual, or a project would quietly
        leave out what needs one.
        """
        plain, includes = self.root / "plain", self.libraries.with_name("include")
        own_headers = _names_in([includes, self._gcc_folder / "include"])
        own_libraries = {
            name.partition(".")[0]
            for name in _names_in([self.libraries, self._gcc_folder, self.root / _TRIPLET / "lib"])
        }
        headers = [_view(cache, Path(each), "*", own_headers) for each in _HEADER_FOLDERS]
        taken = {f"{stem}.{suffix}" for stem in own_libraries for suffix in ("so", "a")}
        libraries = [
            _view(cache, Path(each), pattern, taken)
            for each in LIBRARY_FOLDERS
            for pattern in ("lib*.so", "lib*.a")
        ]
        paths: dict[str, Sequence[Path | None]] = {
            **dict.fromkeys(("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"), headers),
            "LIBRARY_PATH": libraries,
            "CMAKE_INCLUDE_PATH": [includes, *headers],
            "CMAKE_LIBRARY_PATH": [self.libraries],
        }
        return {
            **{name: value for name, value in environ.items() if name not in OVERRULED},
            **{name: str(plain / tool) for name, tool in _COMPILER_VARIABLES.items()},
            "PATH": prepend(plain, environ.get("PATH")),
            **{
                name: os.pathsep.join(map(str, filter(None, (environ.get(name), *folders))))
                for name, folders in paths.items()
            },
        }


def _names_in(folders: Iterable[Path]) -> set[str]:
    return {name for folder in folders for name in os.listdir(folder)}


def _view(cache: Path, folder: Path, pattern: str, hidden: Collection[str]) -> Path | None:
    """Return a folder of links to another's entries, or None if it has none."""
    links = {p.name: str(p) for p in sorted(folder.glob(pattern)) if p.name not in hidden}
    if not links:
        return None
    restore_files(view := cache / "views" / digest_of(links)[:12], links)
    return view
