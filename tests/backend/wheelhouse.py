"""Wheels made from installed packages, so that isolated builds need no index."""

from __future__ import annotations

import importlib.metadata
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from backend.support import BACKEND, TOOLS, Venv, only, run

_NEEDED = (
    *("scikit-build-core", "packaging", "pathspec", "setuptools", "wheel", "ninja", "pybind11"),
    *("build", "pyproject_hooks", "pip", "rich", "markdown-it-py", "mdurl", "pygments"),
    "tomli-w",
)
_NEEDED_ON_3_10 = ("tomli", "exceptiongroup", "typing-extensions")


def top_level_paths(name: str) -> list[Path]:
    distribution = importlib.metadata.distribution(name)
    names = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    return [Path(str(distribution.locate_file(top))) for top in sorted(names)]


def link_packages(venv: Venv, *names: str) -> None:
    for path in (path for name in names for path in top_level_paths(name)):
        (venv.site / path.name).symlink_to(path)


def pack_wheel(paths: list[Path], folder: Path) -> None:
    info = next(path for path in paths if path.suffix == ".dist-info")
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*"))]
    left_out = ("RECORD", "WHEEL", "INSTALLER", "REQUESTED", "direct_url.json")
    with zipfile.ZipFile(folder / f"{info.stem}-py3-none-any.whl", "w") as wheel:
        for file in files:
            if file.is_file() and file.suffix != ".pyc" and file.name not in left_out:
                wheel.write(file, file.relative_to(info.parent))
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        wheel.writestr(f"{info.name}/WHEEL", tags)
        names = [*wheel.namelist(), f"{info.name}/RECORD"]
        wheel.writestr(names[-1], "".join(f'"{name}",,\n' for name in names))


@dataclass(frozen=True)
class Wheelhouse:
    folder: Path

    @classmethod
    def fill(cls, folder: Path) -> Wheelhouse:
        for name in _NEEDED + (_NEEDED_ON_3_10 if sys.version_info < (3, 11) else ()):
            pack_wheel(top_level_paths(name), folder)
        hook = "import sys, scikit_build_core.build as b; b.build_wheel(sys.argv[1])"
        run(sys.executable, "-c", hook, folder, cwd=BACKEND)
        # The launcher scripts of PyPI's CMake do not survive isolation; its programs do.
        own_cmake = (Path(entry, "cmake/data/bin/cmake") for entry in sys.path)
        cmake = next((path for path in own_cmake if path.is_file()), shutil.which("cmake"))
        (folder / "bin").mkdir()
        (folder / "bin/cmake").symlink_to(str(cmake))
        (folder / "bin/ninja").symlink_to(str(shutil.which("ninja", path=TOOLS)))
        return cls(folder)

    @property
    def backend(self) -> str:
        return f"torch-ext-build @ {only(self.folder, 'torch_ext_build-*.whl').as_uri()}"

    def environment(self, cache: Path, *more_wheels: Path) -> dict[str, str | Path]:
        links = [str(folder) for folder in (self.folder, *more_wheels)]
        config = cache / "uv.toml"
        config.write_text(f"no-index = true\nfind-links = {links!r}\n", encoding="utf-8")
        compiler = Path(str(shutil.which("c++"))).parent
        return {
            "PATH": f"{self.folder / 'bin'}:{compiler}:/usr/bin:/bin",
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": " ".join(links),
            "PIP_CONSTRAINT": "",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_COMPILE": "0",
            "UV_CONFIG_FILE": config,
            "UV_CACHE_DIR": cache / "uv",
        }
