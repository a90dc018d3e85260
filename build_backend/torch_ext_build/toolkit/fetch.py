"""Fetches an nvcc of torch's CUDA version into the cache. It needs no root access."""

from __future__ import annotations

import os
import platform
import shutil
from pathlib import Path

from .._util.cache import cache_folder, is_private, own_folder
from .._util.errors import BuildError
from .._util.files import digest_of, make_folder_once, mark_used, read_text, scratch_folder
from .._util.log import log
from .._util.process import follow
from ..probe.frontend import Frontend
from ..spec.facts import Interpreter, release_of
from .pip_or_uv import install_command

_LICENCE = "NVIDIA's licence, the CUDA Toolkit EULA (https://docs.nvidia.com/cuda/eula/)"
# nvidia-cuda-nvcc alone would take an NVVM that is too new for its ptxas.
_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,profiler,nvml]"
_CONDA_CLIENT = ("py-rattler>=0.30,<0.31", "pyyaml")
_SECONDS = 3600
_SIZES = "sizes"


def fetched_toolkits(root: Path, torch_cuda: str | None) -> list[Path]:
    """Return the whole toolkits of torch's CUDA major that this user or root has fetched."""
    major = torch_cuda.partition(".")[0] if torch_cuda else "none"
    caches = filter(
        os.path.isdir, dict.fromkeys([cache_folder(root), own_folder(root, 0).resolve()])
    )
    folders = map(_toolkits_folder, filter(is_private, caches))
    found = [path for f in folders for path in sorted(f.glob(f"{major}.*")) if _is_whole(path)]
    for path in found:
        mark_used(path)
    return found


def _is_whole(folder: Path) -> bool:
    """Whether a toolkit still has its files, which a purge of old ones may have thinned out."""
    return read_text(folder / _SIZES) == _sizes(folder)


def _sizes(folder: Path) -> str:
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return digest_of(sorted(path.lstat().st_size for path in paths if path.name != _SIZES))


def _toolkits_folder(cache: Path) -> Path:
    return cache / "toolkits" / platform.machine()


def fetch_toolkit(root: Path, cuda: str, python: Interpreter, frontend: Frontend) -> Path:
    """Fetch a toolkit into the cache unless it is there, and return its folder.

    CUDA 13 and later come from PyPI. CUDA 12 comes from conda-forge, as its wheels hold no nvcc.
    """
    major, minor = release_of(cuda)
    folder = _toolkits_folder(cache_folder(root)) / f"{major}.{minor}"
    environ = {**python.environ, "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}

    def call(scratch: Path, *command: str | Path) -> None:
        output: list[str] = []
        env = {**environ, "TMPDIR": str(scratch)}
        if follow(command, output.extend, env=env, seconds=_SECONDS):
            lines = list(filter(str.strip, output))
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no output"]
            raise BuildError(f"fetching CUDA {cuda} failed ({errors[-1].strip()})")

    def install(scratch: Path, *requirements: str) -> Path:
        installer = install_command(python.executable, frontend, environ)
        target = ["--only-binary=:all:", "--target", str(scratch / "site")]
        call(scratch, *installer, *target, *requirements)
        return scratch / "site"

    def from_pypi(new: Path) -> None:
        wanted = f"{_WHEELS}=={major}.{minor}.*"
        size = "about 100 MB, 270 MB on disk"
        log(f"fetching {wanted} into {folder}: {size}, under {_LICENCE}", important=True)
        with scratch_folder(new.parent) as scratch:
            for part in (install(scratch, wanted) / f"nvidia/cu{major}").iterdir():
                part.rename(new / part.name)

    def from_conda_forge(new: Path) -> None:
        log(
            f"fetching nvcc {major}.{minor} from conda-forge into {folder}: about 130 MB, 370 MB "
            f"on disk, under {_LICENCE}. py-rattler (BSD licence) does it, and is not kept",
            important=True,
        )
        with scratch_folder(new.parent) as scratch:
            script = [Path(__file__).with_name("fetch_conda.py"), install(scratch, *_CONDA_CLIENT)]
            call(scratch, python.executable, *script, f"{major}.{minor}", new, folder, scratch)

    def fill(new: Path) -> None:
        (from_conda_forge if major < 13 else from_pypi)(new)
        (new / _SIZES).write_text(_sizes(new), encoding="ascii")

    try:
        if folder.exists() and not _is_whole(folder):
            shutil.rmtree(folder)
        return make_folder_once(folder, fill)
    except OSError as error:
        cure = "Name another folder with -C torch.cache-dir=FOLDER"
        raise BuildError(f"cannot write to {root} ({error.strerror}). {cure}") from None
