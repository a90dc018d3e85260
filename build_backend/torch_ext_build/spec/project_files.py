"""Reads a project's files for what its build will need or do, without running any of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from .._util.files import read_text

_BUILD_FILE = re.compile(
    r"setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|(GNUm|M|m)akefile|meson\.build|configure"
    r"|.*\.(cmake|mk)"
)
_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hpp)")
_INCLUDE = re.compile(r"""(?m)^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)""")
_CUDA_RUNTIME = re.compile(r"""(?m)^#include *[<"](cuda(_runtime\w*)?\.h|(ATen|c10)/cuda/)""")
_GIT = re.compile(r"\.git")
_NOT_BUILT = re.compile(
    r"\..*|tests?|docs?|examples?|samples?|benchmarks?|tutorials?|CMakeFiles|torch_ext_build"
)
_VENDORED = re.compile(r"(?i)(^|/)((third|3rd)[-_]?party|vendor(ed)?|extern(al)?)/")
_VARIABLE_PATTERNS = {
    ".py": r"""["']([A-Z][A-Z0-9]*_\w*|[A-Z]{2,})["'{]|env(?:iron(?:\.get)?)?[(\[]["'](\w+)["']""",
    ".toml": r"""\benv(?:\.|\s*=\s*["'])(\w+)""",
    **dict.fromkeys((".cmake", ".txt"), r"\bENV[{ ] *(\w+)"),
}
_SHELL_VARIABLE = r"(?:\$[({]?|\bifn?def +)([A-Za-z_]\w+)"


class BuildFiles:
    """The text of a project's build files, and of the scripts that they import or name."""

    def __init__(self, root: Path) -> None:
        self._root, paths = root, list(project_files(root, _NOT_BUILT))
        self.kernels = [path for path in paths if path.suffix == ".cu"]
        self._sources = [path for path in paths if _SOURCE.fullmatch(path.suffix)]
        scripts = {p: p.relative_to(root) for p in paths if p.suffix in (".py", ".sh")}
        self._texts: dict[Path, str] = {}
        found = [path for path in paths if _BUILD_FILE.fullmatch(path.name)]
        while found:
            self._texts |= {path: read_text(path) for path in found}
            text = "\n".join(self._texts[path] for path in found)
            imported = re.findall(
                r'(?m)(?:^\s*(?:from|import) +\.*|^build-backend *= *")(\w+)', text
            )
            words = {*imported, *re.findall(r"\b[\w-]+\.(?:py|sh)\b", text)} - {"__init__.py"}
            found = [
                path
                for path, name in scripts.items()
                if path not in self._texts and words.intersection((*name.parts, path.stem))
            ]

    def mention(self, pattern: str, *, in_vendored: bool = True) -> bool:
        return any(
            re.search(pattern, text)
            for path, text in self._texts.items()
            if in_vendored or not self._is_vendored(path)
        )

    @property
    def count(self) -> int:
        """How many C and C++ sources the project has."""
        return sum(path.suffix in (".c", ".cc", ".cpp", ".cxx") for path in self._sources)

    @cached_property
    def includes(self) -> frozenset[str]:
        """The headers that the project's own sources name, whether or not they are compiled."""
        texts = (read_text(path) for path in self._sources if not self._is_vendored(path))
        return frozenset(name for text in texts for name in _INCLUDE.findall(text))

    @property
    def plainly_need_cuda(self) -> bool:
        """Whether they name a CUDA extension, or a source that always includes CUDA's runtime."""
        if self.kernels and self.mention("CUDAExtension", in_vendored=False):
            return True
        return any(
            _CUDA_RUNTIME.search(read_text(path).partition("#if")[0])
            and self.mention(rf"\b{re.escape(path.name)}\b")
            for path in self._sources
            if path.suffix.startswith((".cc", ".cpp", ".cxx")) and not self._is_vendored(path)
        )

    def _is_vendored(self, path: Path) -> bool:
        return bool(_VENDORED.search(str(path.relative_to(self._root))))

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that may be variables. One that ends in _ is a prefix."""
        return frozenset(
            "".join(found.groups(""))
            for path, text in self._texts.items()
            for found in re.finditer(_VARIABLE_PATTERNS.get(path.suffix, _SHELL_VARIABLE), text)
        )


def force_build_variables(root: Path) -> dict[str, str]:
    """Return the variable, if any, that stops setup.py from downloading a wheel, with its value."""
    text = read_text(root / "setup.py")
    value = "1" if re.search(r"int\(.*_FORCE_BUILD", text) else "TRUE"
    return dict.fromkeys(re.findall(r"""["'](\w+_FORCE_BUILD)["']""", text)[:1], value)


def requires_variable(root: Path, name: str) -> bool:
    """Whether setup.py reads a variable, and has no default for it."""
    uses = re.findall(
        rf"""(environ\[)?["']{name}["'](\]\s*=(?!=))?""", read_text(root / "setup.py")
    )
    return bool(uses) and all(is_indexed and not is_set for is_indexed, is_set in uses)


def imports_pkg_resources(root: Path) -> bool:
    return bool(re.search(r"(?m)^\s*(from|import) +pkg_resources\b", read_text(root / "setup.py")))


def project_files(root: Path, skipped: re.Pattern[str] = _GIT) -> Iterator[Path]:
    """Yield the files in a project's folder, apart from any venv and the `skipped` folders."""
    for folder, children, files in os.walk(root):
        is_venv = folder != str(root) and ("pyvenv.cfg" in files or "conda-meta" in children)
        children[:] = [] if is_venv else [name for name in children if not skipped.fullmatch(name)]
        yield from (Path(folder, name) for name in files)


def empty_submodules(root: Path) -> list[str]:
    """Return the git submodules that have not been fetched."""
    paths = re.findall(r'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$', read_text(root / ".gitmodules"))
    return [path for path in paths if not any((root / path).glob("[!.]*"))]


def setup_py_line(root: Path, number: int) -> str:
    return "".join(read_text(root / "setup.py").split("\n")[number - 1 : number]).strip()
