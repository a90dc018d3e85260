"""Names and digests all that must be the same for a wheel to be reused.

Each input has a label, such as "variable CFLAGS", by which a miss names its cause.
"""

from __future__ import annotations

import functools
import os
import platform
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._util.cache import keyed_digest
from ..._util.files import read_text
from ..._util.run import run
from ...spec.build_spec import BuildSpec
from ...spec.environment import hashed, is_named, is_of_tools
from ...spec.facts import VIEWS_NVCC
from ...spec.plan import Plan
from ...spec.settings import wheel_settings
from ..sources.package import Package, tree_digest
from ..workspace import Workspace
from .states import FileStates, content_of, listing_of

_DATABASES = (
    *("/var/lib/dpkg/status", "/var/lib/rpm/Packages", "/var/lib/rpm/rpmdb.sqlite"),
    *("/lib/apk/db/installed", "/var/lib/pacman/local"),
)
_HEADER_FOLDERS = ("/usr/include", "/usr/local/include")
_OTHER_FOLDERS = ("/opt", "/usr/local", "/usr/share", "/usr/local/share")


class Inputs:
    """The inputs of one spec, as they are now."""

    def __init__(self, workspace: Workspace, package: Package, spec: BuildSpec) -> None:
        assert spec.plan is not None
        self._workspace, self._package, self._spec, self._plan = workspace, package, spec, spec.plan
        self.states = FileStates(workspace)
        declared = {**self._of_spec(), **self._of_system()}
        self.declared = {k: keyed_digest(workspace.cache, v) for k, v in declared.items()}
        self._of_system_before = self.states.seen()

    def watched(self) -> dict[str, str]:
        """Return the states of the files and folders that the wheel has been seen to depend on."""
        return self.states.seen() | self._of_system_before

    def differences(self, stored: Mapping[str, str], optional: Collection[str]) -> list[str]:
        """Return the labels in which a stored build differs. It may lack the `optional` ones."""
        labels = [*(each for each in self.declared if each not in optional), *stored]
        own = [each for each in dict.fromkeys(labels) if not _is_reported(each, self.declared)]
        return [each for each in own if stored.get(each) != self.declared.get(each)] or [
            each for each in stored if each not in own and stored[each] != self.states.of(each)
        ]

    def after_build(
        self, reported: Mapping[str, Sequence[str]], wheel: Path, began: int
    ) -> dict[str, str] | str:
        """Return all the inputs of a build that began at that time, or why they are not known."""
        if reported["unknown"]:
            return reported["unknown"][0]
        self.states = FileStates(self._workspace)
        found = dict(self.declared)
        kinds = {"read": "file", "included": "files in", "searched": "folder"}
        for kind, spelled in ((k, Path(p)) for k in kinds for p in reported[k]):
            path = Path(os.path.realpath(spelled))
            if str(path) != os.path.normpath(spelled) and not self._is_covered(spelled):
                label = f"link {self.states.portable(str(spelled))}"
                found.setdefault(label, self.states.of(label))
            if self._is_covered(path) or (kind != "read" and self.states.site_of(path)):
                continue
            if path.exists() and path.stat().st_ctime_ns >= began and not self.states.site_of(path):
                return f"{path} has changed during the build"
            label = f"{kinds[kind]} {self.states.portable(str(path))}"
            found.setdefault(label, self.states.of(label))
        if self.states.venv and _mentions(wheel, self._workspace.python.executable.parents[1]):
            found["place of the venv"] = self.states.of("place of the venv")
        return found

    def _of_spec(self) -> dict[str, object]:
        spec, workspace = self._spec, self._workspace
        variables = hashed(spec.environ, self._package.build_files.variables)
        settings = {k: v for k, v in wheel_settings(spec.settings).items() if k != "archs"}
        return {
            "source": [spec.source, spec.command and spec.command.source],
            "torch": [workspace.torch_build, self._plan.torch.is_broken],
            "torch-ext-build": own_code(),
            "isolation": workspace.isolated,
            "package settings": replace(spec.package, kernels="", kernel_rule={}),
            "choice of kernels": str(self._package.kernels),
            **_toolchain(self._plan, spec.environ),
            **{f"setting {key}": value for key, value in settings.items()},
            **{f"setting -C {key}": value for key, value in spec.backend_settings.items()},
            **{
                f"variable {name}": self.states.portable(value) for name, value in variables.items()
            },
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
                labels += [
                    f"{'file' if path.is_file() else kind} {self.states.portable(str(path))}"
                ]
                labels += self._under_prefix(path.parent if path.name == "bin" else path)
        for name in (*self._plan.compilers.cc[:1], *self._plan.compilers.cxx[:1]):
            self.states.of(f"folder {os.path.abspath(name)}")  # for `watched`
        cpu = re.findall(r"(?m)^(?:flags|Features).*", read_text(Path("/proc/cpuinfo")))[:1]
        return {
            "CPU": [platform.machine(), cpu],
            "system packages": [self.states.of(f"folder {os.path.abspath(p)}") for p in databases],
            "modules outside any package": list(self._loose_modules()),
            **{label: self.states.of(label) for label in labels},
        }

    def _under_prefix(self, prefix: Path) -> list[str]:
        """Return the labels of the folders in which CMake and pkg-config look for a package."""
        libraries = ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu")
        packages = [f"{a}/{b}" for a in (*libraries, "share") for b in ("cmake", "pkgconfig")]
        kinds = {"folder": ("include", *libraries), "files in": packages}
        return [
            f"{kind} {self.states.portable(str(prefix / name))}"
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
                    yield path.name, content_of(path)

    def _is_covered(self, path: Path) -> bool:
        """Whether a path is of the source, the build requirements or the build's own files."""
        own = (self._workspace.scratch, *self._spec.temporary_folders)
        is_temporary = any(part.startswith("torch-ext-build-") for part in path.parts[:-1])
        is_view = bool(self._plan.cuda and path.is_relative_to(self._plan.cuda.view))
        is_own = (
            is_view or any(map(path.is_relative_to, own)) or (is_temporary and not path.exists())
        )
        return is_own and not self.states.site_of(path)


def _is_reported(label: str, declared: Collection[str]) -> bool:
    return label not in declared and label.startswith(
        ("file ", "files in ", "folder ", "link ", "place ")
    )


@functools.cache
def own_code() -> str:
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
        found[label] = [version, [listing_of(Path(word)) for word in words if "/" in word]]
    return found


def _mentions(wheel: Path, folder: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(os.fsencode(folder) in archive.read(name) for name in archive.namelist())
