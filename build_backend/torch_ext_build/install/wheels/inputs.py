"""Names and digests all that must be the same for a wheel to be reused.

Each input has a label, such as "variable CFLAGS", by which a miss names its cause.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._util.cache import keyed_digest
from ..._util.files import digest_of, file_digest, read_text
from ..._util.run import run
from ...spec.build_spec import BuildSpec
from ...spec.environment import hashed, is_named, is_of_tools
from ...spec.facts import VIEWS_NVCC
from ...spec.flags import site_dirs
from ...spec.plan import Plan
from ...spec.settings import wheel_settings
from ..sources.package import Package, tree_digest
from ..workspace import Workspace

_DATABASES = (
    *("/var/lib/dpkg/status", "/var/lib/rpm/Packages", "/var/lib/rpm/rpmdb.sqlite"),
    *("/lib/apk/db/installed", "/var/lib/pacman/local"),
)
_HEADER_FOLDERS = ("/usr/include", "/usr/local/include")
_OTHER_FOLDERS = ("/opt", "/usr/local", "/usr/share", "/usr/local/share")
_MOST_FILES = 100_000  # under one header folder; with more, the wheel is never reused
# In a label, these stand for the target's site-packages and for its venv.
_SITE, _VENV = "<site-packages>", "<venv>"


class Inputs:
    """The inputs of one spec, as they are now."""

    def __init__(self, workspace: Workspace, package: Package, spec: BuildSpec) -> None:
        assert spec.plan is not None
        self._workspace, self._package, self._spec, self._plan = workspace, package, spec, spec.plan
        prefix = workspace.python.executable.parents[1]
        self._venv = prefix.resolve() if (prefix / "pyvenv.cfg").exists() else None
        self._sites = [site.resolve() for site in (workspace.stage, *site_dirs(spec.plan))]
        self._states: dict[str, str] = {}
        declared = {**self._of_spec(), **self._of_system()}
        self.declared = {k: keyed_digest(workspace.cache, v) for k, v in declared.items()}

    def differences(self, stored: Mapping[str, str], optional: Collection[str]) -> list[str]:
        """Return the labels in which a stored build differs. It may lack the `optional` ones."""
        labels = [*(each for each in self.declared if each not in optional), *stored]
        own = [each for each in dict.fromkeys(labels) if not _is_reported(each, self.declared)]
        return [each for each in own if stored.get(each) != self.declared.get(each)] or [
            each for each in stored if each not in own and stored[each] != self._state_of(each)
        ]

    def after_build(
        self, reported: Mapping[str, Sequence[str]], wheel: Path, began: int
    ) -> dict[str, str] | str:
        """Return all the inputs of a build that began at that time, or why they are not known."""
        if reported["unknown"]:
            return reported["unknown"][0]
        self._states.clear()
        found = dict(self.declared)
        kinds = {"read": "file", "included": "files in", "searched": "folder"}
        for kind, spelled in ((k, Path(p)) for k in kinds for p in reported[k]):
            path = Path(os.path.realpath(spelled))
            if str(path) != os.path.normpath(spelled) and not self._is_covered(spelled):
                label = f"link {self._portable(str(spelled))}"
                found.setdefault(label, self._state_of(label))
            if self._is_covered(path) or (kind != "read" and self._site_of(path)):
                continue
            if path.exists() and path.stat().st_ctime_ns >= began and not self._site_of(path):
                return f"{path} has changed during the build"
            label = f"{kinds[kind]} {self._portable(str(path))}"
            found.setdefault(label, self._state_of(label))
        if self._venv and _mentions(wheel, self._workspace.python.executable.parents[1]):
            found["place of the venv"] = self._state_of("place of the venv")
        return found

    def _of_spec(self) -> dict[str, object]:
        spec, workspace = self._spec, self._workspace
        variables = hashed(spec.environ, self._package.build_files.variables)
        settings = {k: v for k, v in wheel_settings(spec.settings).items() if k != "archs"}
        return {
            "source": [spec.source, spec.command and spec.command.source],
            "torch": [workspace.torch_build, self._plan.torch.is_broken],
            "torch-ext-build": _own_code(),
            "isolation": workspace.isolated,
            "package settings": replace(spec.package, kernels="", kernel_rule={}),
            "choice of kernels": str(self._package.kernels),
            **_toolchain(self._plan, spec.environ),
            **{f"setting {key}": value for key, value in settings.items()},
            **{f"setting -C {key}": value for key, value in spec.backend_settings.items()},
            **{f"variable {name}": self._portable(value) for name, value in variables.items()},
            **{f"package {name}": build for name, build in spec.distributions.items()},
            **{f"build requirement {name}": build for name, build in spec.requirements.items()},
        }

    def _of_system(self) -> dict[str, object]:
        """Return the package databases, and the listings of the folders that builds search.

        A compiler reports what it has read, and never what it has looked for in vain.
        """
        environ, cuda = self._spec.environ, self._plan.cuda
        prefixes = [self._workspace.python.executable.parents[1], environ.get("CONDA_PREFIX", "/")]
        databases = [*_DATABASES, *(f"{prefix}/conda-meta" for prefix in prefixes)]
        labels = [f"files in {folder}" for folder in _HEADER_FOLDERS]
        labels += [
            f"folder {f}" for f in (*_OTHER_FOLDERS, *(cuda.toolkit.tool_dirs if cuda else ()))
        ]
        labels += self._under_prefix(Path("/usr")) + self._under_prefix(Path("/usr/local"))
        for name, value in hashed(environ, self._package.build_files.variables).items():
            is_read = is_of_tools(name) or is_named(name, self._package.build_files.variables)
            paths = re.findall(r"(?:^|[:; =])(/[^:; ]+)", value) if name != "HOME" else []
            for path in map(Path, paths if is_read or name.endswith("PATH") else ()):
                kind = "files in" if re.fullmatch(r"C(\w+_INCLUDE_)?PATH", name) else "folder"
                labels += [f"{'file' if path.is_file() else kind} {self._portable(str(path))}"]
                labels += self._under_prefix(path.parent if path.name == "bin" else path)
        cpu = re.findall(r"(?m)^(?:flags|Features).*", read_text(Path("/proc/cpuinfo")))[:1]
        return {
            "CPU": [platform.machine(), cpu],
            "system packages": [_listing(Path(path)) for path in databases],
            "modules outside any package": list(self._loose_modules()),
            **{label: self._state_of(label) for label in labels},
        }

    def _under_prefix(self, prefix: Path) -> list[str]:
        """Return the labels of the folders in which CMake and pkg-config look for a package."""
        libraries = ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu")
        packages = [f"{a}/{b}" for a in (*libraries, "share") for b in ("cmake", "pkgconfig")]
        kinds = {"folder": ("include", *libraries), "files in": packages}
        return [
            f"{kind} {self._portable(str(prefix / name))}"
            for kind, names in kinds.items()
            for name in names
            if os.path.isdir(prefix / name)
        ]

    def _loose_modules(self) -> Iterator[tuple[str, str]]:
        installed = self._workspace.installed.values()
        owned = {name.partition("/")[0] for each in installed for name in each.file_names}
        for folder in self._workspace.python.sys_path:
            for path in sorted(folder.glob("[!.]*")) if "-packages" in folder.name else ():
                if path.name not in owned and not re.search(r"-info$|^__pycache__$", path.name):
                    yield path.name, _content(path)

    def _state_of(self, label: str) -> str:
        """Return a digest of the file or folder that a label names."""
        if label not in self._states:
            kind, text = re.split(r" (?=[/<]|venv$)", label, maxsplit=1)
            places = [text.replace(_SITE, str(site)) for site in self._sites]
            path = Path(next(filter(os.path.exists, places), text).replace(_VENV, str(self._venv)))
            if kind == "file":
                self._states[label] = _content(path)
            elif kind == "link":
                self._states[label] = digest_of(self._portable(os.path.realpath(path)))
            elif text == "venv":
                self._states[label] = digest_of(self._venv)
            elif text.startswith((_SITE, _VENV)):  # where only names are the same in another venv
                self._states[label] = digest_of(self._names_of_no_package(path, kind))
            else:
                self._states[label] = _listing(path, is_deep=kind == "files in")
        return self._states[label]

    def _names_of_no_package(self, folder: Path, kind: str) -> list[str]:
        owned = {
            os.path.normpath(each.info.parent.resolve() / name)
            for each in self._workspace.installed.values()
            for name in each.file_names
            if name.startswith("../")
        }
        paths = folder.glob("**/*" if kind == "files in" else "*")
        return sorted(
            str(p.relative_to(folder)) for p in paths if p.is_file() and str(p) not in owned
        )

    def _site_of(self, path: Path) -> Path | None:
        return next(filter(path.is_relative_to, self._sites), None)

    def _portable(self, text: str) -> str:
        """Return a text with the target's folders spelled as they would be for any venv."""
        prefix = self._workspace.python.executable.parents[1]
        names = [(site, _SITE) for site in self._sites]
        for folder, name in [*names, *((v, _VENV) for v in (self._venv, prefix) if self._venv)]:
            text = re.sub(rf"{re.escape(str(folder))}(?![^/:; ])", name, text)
        return text

    def _is_covered(self, path: Path) -> bool:
        """Whether a path is of the source, the build requirements or the build's own files."""
        own = (self._workspace.scratch, *self._spec.temporary_folders)
        is_temporary = any(part.startswith("torch-ext-build-") for part in path.parts[:-1])
        is_view = bool(self._plan.cuda and path.is_relative_to(self._plan.cuda.view))
        is_own = (
            is_view or any(map(path.is_relative_to, own)) or (is_temporary and not path.exists())
        )
        return is_own and not self._site_of(path)


def _is_reported(label: str, declared: Collection[str]) -> bool:
    return label not in declared and label.startswith(
        ("file ", "files in ", "folder ", "link ", "place ")
    )


@functools.cache
def _own_code() -> str:
    return tree_digest(Path(__file__).parents[2])


def _toolchain(plan: Plan, environ: Mapping[str, str]) -> dict[str, object]:
    programs = {"C compiler": plan.compilers.cc, "C++ compiler": plan.compilers.cxx}
    found: dict[str, object] = {}
    if cuda := plan.cuda:
        programs["nvcc"] = (str(cuda.view / VIEWS_NVCC),)
        programs["host compiler"] = (str(cuda.toolkit.host_compiler),)
        found["GPUs"] = [cuda.archs, cuda.archs_given, cuda.archs_override_project, cuda.gpus]
    for label, words in programs.items():
        version = run([*words, "--version"], env=environ).output if words else ""
        found[label] = [version, [_listing(Path(word)) for word in words if "/" in word]]
    return found


def _content(path: Path) -> str:
    try:
        return file_digest(path) if path.is_file() else "no file"
    except OSError as error:
        return str(error.strerror)


def _listing(path: Path, *, is_deep: bool = False) -> str:
    """Return a digest of the names, sizes and dates of a folder's files, or of one file's."""
    marks: list[object] = []
    for folder, children, files in (
        os.walk(path) if os.path.isdir(path) else [("", [], [str(path)])]
    ):
        for name in sorted(files):
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                marks.append((folder and name, status.st_size, status.st_mtime_ns))
        children.sort()
        marks.append(list(children))
        if not is_deep or len(marks) > _MOST_FILES:
            break
    return digest_of(marks) if len(marks) <= _MOST_FILES else os.urandom(16).hex()


def _mentions(wheel: Path, folder: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(os.fsencode(folder) in archive.read(name) for name in archive.namelist())
