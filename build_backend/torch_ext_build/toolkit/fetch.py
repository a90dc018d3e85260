"""Fetches an nvcc of torch's CUDA version, headers for one, or ccache, into the cache."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .._util.cache import cache_folder, is_private, own_folder
from .._util.errors import BuildError
from .._util.files import digest_of, make_folder_once, mark_used, read_text, scratch_folder
from .._util.log import log, warn
from .._util.process import follow
from ..probe.frontend import Frontend
from ..probe.installers.pip_config import install_defaults
from ..spec.facts import Interpreter, release_of
from .parts import Part
from .pip_or_uv import install_command

_LICENCE = "NVIDIA's licence, the CUDA Toolkit EULA (https://docs.nvidia.com/cuda/eula/)"
# nvidia-cuda-nvcc alone would take an NVVM that is too new for its ptxas.
_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,profiler,nvml]"
_FROM_CONDA = ("cuda-nvcc-impl", "cuda-driver-dev", "cuda-profiler-api", "cuda-nvml-dev")
_CLIENT = ("py-rattler>=0.30,<0.31", "pyyaml")
_SECONDS, _CCACHE_SECONDS, _DAY = 3600, 120, 24 * 3600
_SIZES = "sizes"


def fetched_toolkits(root: Path, torch_cuda: str | None) -> list[Path]:
    """Return the whole toolkits of torch's CUDA major that this user or root has fetched."""
    return _fetched(root, f"{(torch_cuda or 'none').partition('.')[0]}.*")


def fetched_parts(root: Path, torch_cuda: str | None) -> list[Path]:
    """Return the folders of the parts that have been fetched for torch's CUDA version."""
    return _fetched(root, f"[!.]*-{torch_cuda}")


def fetched_ccache(root: Path) -> str | None:
    return next((str(folder / "bin/ccache") for folder in _fetched(root, "ccache")), None)


def _fetched(root: Path, pattern: str) -> list[Path]:
    caches = filter(
        os.path.isdir, dict.fromkeys([cache_folder(root), own_folder(root, 0).resolve()])
    )
    folders = map(_toolkits_folder, filter(is_private, caches))
    found = [path for f in folders for path in sorted(f.glob(pattern)) if _is_whole(path)]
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


@dataclass(frozen=True)
class Fetcher:
    """Fetches for one CUDA version, with the user's installer. What is cached is not fetched."""

    root: Path  # of the cache
    cuda: str
    python: Interpreter
    frontend: Frontend
    subject: str = ""  # what is fetched, if it is not of CUDA
    seconds: int = _SECONDS  # for each step

    @property
    def _version(self) -> str:
        return ".".join(map(str, release_of(self.cuda)))

    def toolkit(self) -> None:
        """Fetch nvcc: from PyPI for CUDA 13 on, and from conda-forge for 12, which has no wheel."""
        major = release_of(self.cuda)[0]

        def from_pypi(new: Path, folder: Path, scratch: Path) -> None:
            wanted = f"{_WHEELS}=={self._version}.*"
            size = "about 100 MB, 270 MB on disk"
            log(f"fetching {wanted} into {folder}: {size}, under {_LICENCE}", important=True)
            for part in (self._install(scratch, wanted) / f"nvidia/cu{major}").iterdir():
                part.rename(new / part.name)

        def from_conda_forge(new: Path, folder: Path, scratch: Path) -> None:
            log(
                f"fetching nvcc {self._version} from conda-forge into {folder}: about 130 MB, 370 "
                f"MB on disk, under {_LICENCE}. py-rattler (BSD licence) does it, and is not kept",
                important=True,
            )
            # Accept an older minor version if the channel lacks torch's own.
            version = f"cuda-version >={major},<={self._version}"
            self._from_conda_forge(new, folder, scratch, version, *_FROM_CONDA)

        self._make(self._version, from_conda_forge if major < 13 else from_pypi)

    def part(self, part: Part) -> None:
        """Fetch a part's headers. Its libraries are dropped: a module must link those it loads."""

        def headers(new: Path, folder: Path, scratch: Path) -> None:
            wanted = f"cuda-toolkit[{part.extra}]=={self._version}.*"
            size = f"about {part.megabytes} MB, of which only the headers stay"
            log(f"fetching {wanted} into {folder}: {size}, under {_LICENCE}", important=True)
            for include in self._install(scratch, wanted).glob("nvidia/*/include"):
                shutil.copytree(include, new / "include", dirs_exist_ok=True)
            if not (new / "include" / part.header).exists():
                raise BuildError(f"{wanted} has no {part.header}")

        self._make(f"{part.extra}-{self._version}", headers)

    def ccache(self, *, insist: bool) -> None:
        """Fetch ccache, or say why not. After a failure it rests for a day, unless `insist`."""
        failed = _toolkits_folder(cache_folder(self.root)) / "ccache-failed"
        if not insist and failed.exists() and failed.stat().st_mtime > time.time() - _DAY:
            return

        def download(new: Path, folder: Path, scratch: Path) -> None:
            about = "about 30 MB, under the GPL. CCACHE_DISABLE=1 does without it"
            log(f"fetching ccache from conda-forge into {folder}: {about}", important=True)
            quick = replace(self, subject="ccache", seconds=_CCACHE_SECONDS)
            quick._from_conda_forge(new, folder, scratch, "ccache >=4.7")

        try:
            self._make("ccache", download)
        except BuildError as error:
            cure = "To compile each file only once, run: apt install ccache"
            warn(f"going on without a compiler cache, as {str(error).rstrip('.')}. {cure}")
            with contextlib.suppress(OSError):
                failed.touch()

    def _from_conda_forge(self, new: Path, folder: Path, scratch: Path, *packages: str) -> None:
        script = [Path(__file__).with_name("fetch_conda.py"), self._install(scratch, *_CLIENT)]
        self._call(scratch, self.python.executable, *script, new, folder, scratch, *packages)

    def _make(self, name: str, download: Callable[[Path, Path, Path], None]) -> None:
        folder = _toolkits_folder(cache_folder(self.root)) / name

        def fill(new: Path) -> None:
            with scratch_folder(new.parent) as scratch:
                download(new, folder, scratch)
            (new / _SIZES).write_text(_sizes(new), encoding="ascii")

        try:
            if folder.exists() and not _is_whole(folder):
                shutil.rmtree(folder)
            make_folder_once(folder, fill)
        except OSError as error:
            cure = "Name another folder with -C torch.cache-dir=FOLDER"
            raise BuildError(f"cannot write to {self.root} ({error.strerror}). {cure}") from None

    @property
    def _environ(self) -> dict[str, str]:
        # An image's constraints pin its own copies of NVIDIA's wheels, and not ours.
        own = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_CONSTRAINT": os.devnull}
        return {**self.python.environ, **own}

    def _install(self, scratch: Path, *requirements: str) -> Path:
        installer = install_command(self.python.executable, self.frontend, self._environ)
        target = ["--only-binary=:all:", "--target", str(scratch / "site")]
        self._call(scratch, *installer, *target, *requirements)
        return scratch / "site"

    def _call(self, scratch: Path, *command: str | Path) -> None:
        output: list[str] = []
        env = {**self._environ, "TMPDIR": str(scratch)}
        if proxy := install_defaults(env, self.python.executable.parents[1]).get("--proxy"):
            env = {"https_proxy": proxy, "http_proxy": proxy, **env}  # for conda-forge
        if follow(command, output.extend, env=env, seconds=self.seconds):
            lines = list(filter(str.strip, output))
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no output"]
            subject = self.subject or f"CUDA {self.cuda}"
            raise BuildError(f"fetching {subject} failed ({errors[-1].strip()})")
