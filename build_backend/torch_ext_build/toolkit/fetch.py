"""Fetches into the cache what a machine lacks: nvcc, headers, ccache, a Python or a sysroot."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .._util.cache import cache_folder, is_private, own_folder
from .._util.errors import BuildError
from .._util.files import is_sealed, make_folder_once, mark_used, scratch_folder, seal
from .._util.log import log, warn
from .._util.process import follow
from ..probe.frontend import Frontend
from ..probe.installers.pip_config import install_defaults
from ..spec.facts import Interpreter, release_of
from .parts import Part
from .pip_or_uv import install_command
from .sysroot import OLD_LIBSTDCXX, PACKAGES, Sysroot

_LICENCE = "NVIDIA's licence, the CUDA Toolkit EULA (https://docs.nvidia.com/cuda/eula/)"
# nvidia-cuda-nvcc alone would take an NVVM that is too new for its ptxas.
_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,profiler,nvml]"
_FROM_CONDA = ("cuda-nvcc-impl", "cuda-driver-dev", "cuda-profiler-api", "cuda-nvml-dev")
_CLIENT = ("py-rattler>=0.30,<0.31", "pyyaml")
_SECONDS, _CCACHE_SECONDS, _DAY = 3600, 120, 24 * 3600
# With these conda's Python would link a module to its own folder, which is in our cache.
_CONDA_FLAGS = r"(-B |-isystem |-L|-Wl,-rpath(-link)?,){}[\w/]*"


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
    folders = (cache / "toolkits" for cache in filter(is_private, caches))
    found = [path for f in folders for path in sorted(f.glob(pattern)) if is_sealed(path)]
    for path in found:
        mark_used(path)
    return found


@dataclass(frozen=True)
class Fetcher:
    """Fetches for one CUDA version, with the user's installer. What is cached is not fetched."""

    root: Path  # of the cache
    cuda: str
    interpreter: Interpreter
    frontend: Frontend
    subject: str = ""  # what is fetched, if it is not of CUDA
    seconds: int = _SECONDS  # for each step
    forbidden_by: str = ""  # the setting, if fetching is off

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
            # For Arm the channel also has builds for Jetson, whose variant is tegra.
            variant = ["arm-variant * sbsa"] * (platform.machine() == "aarch64")
            self._from_conda_forge(new, folder, scratch, version, *variant, *_FROM_CONDA)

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
        failed = cache_folder(self.root) / "toolkits/ccache-failed"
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

    def python(self, version: str) -> Path:
        """Fetch a Python with its headers, and return its executable."""

        def download(new: Path, folder: Path, scratch: Path) -> None:
            fetcher = self._announced(f"Python {version}", folder, "about 50 MB, 190 MB on disk")
            fetcher._from_conda_forge(new, folder, scratch, f"python {version}.*")
            for path in new.glob("lib/python*/_sysconfigdata_*.py"):
                text = path.read_text(encoding="utf-8")
                flags = re.sub(r"'\n +'", "", text)  # joins the pieces of each string
                path.unlink()  # a hard link
                flags = re.sub(_CONDA_FLAGS.format(re.escape(str(folder))), "", flags)
                path.write_text(flags, encoding="utf-8")

        return self._make(f"python-{version}", download) / "bin/python"

    def sysroot(self) -> Sysroot:
        """Fetch the compilers and the old system's libraries for --platform."""

        def download(new: Path, folder: Path, scratch: Path) -> None:
            about = "about 130 MB, 650 MB on disk, under the GPL and the LGPL"
            fetcher = self._announced("gcc 12 and a sysroot", folder, about)
            fetcher._from_conda_forge(new, folder, scratch, *PACKAGES)
            fetcher._from_conda_forge(old := scratch / "old", old, scratch, OLD_LIBSTDCXX)
            Sysroot(new).assemble(old / "lib/libstdc++.so.6")

        return Sysroot(self._make("sysroot", download))

    def _announced(self, subject: str, folder: Path, about: str) -> Fetcher:
        if self.forbidden_by:
            raise BuildError(
                f"{subject} must be fetched, which {self.forbidden_by} forbids. Run this once "
                "with -C torch.fetch-toolkit=auto."
            )
        log(f"fetching {subject} from conda-forge into {folder}: {about}", important=True)
        return replace(self, subject=subject)

    def _from_conda_forge(self, new: Path, folder: Path, scratch: Path, *packages: str) -> None:
        client = (
            scratch / "site" if (scratch / "site").exists() else self._install(scratch, *_CLIENT)
        )
        script = [Path(__file__).with_name("fetch_conda.py"), client]
        self._call(scratch, self.interpreter.executable, *script, new, folder, scratch, *packages)

    def _make(self, name: str, download: Callable[[Path, Path, Path], None]) -> Path:
        folder = cache_folder(self.root) / "toolkits" / name

        def fill(new: Path) -> None:
            with scratch_folder(new.parent) as scratch:
                download(new, folder, scratch)
            seal(new)

        try:
            if folder.exists() and not is_sealed(folder):
                shutil.rmtree(folder)
            mark_used(make_folder_once(folder, fill))
        except OSError as error:
            cure = "Name another folder with -C torch.cache-dir=FOLDER"
            raise BuildError(f"cannot write to {self.root} ({error.strerror}). {cure}") from None
        return folder

    @property
    def _environ(self) -> dict[str, str]:
        # An image's constraints pin its own copies of NVIDIA's wheels, and not ours.
        own = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_CONSTRAINT": os.devnull}
        return {**self.interpreter.environ, **own}

    def _install(self, scratch: Path, *requirements: str) -> Path:
        installer = install_command(self.interpreter.executable, self.frontend, self._environ)
        target = ["--only-binary=:all:", "--target", str(scratch / "site")]
        self._call(scratch, *installer, *target, *requirements)
        return scratch / "site"

    def _call(self, scratch: Path, *command: str | Path) -> None:
        output: list[str] = []
        env = {**self._environ, "TMPDIR": str(scratch)}
        if proxy := install_defaults(env, self.interpreter.executable.parents[1]).get("--proxy"):
            env = {"https_proxy": proxy, "http_proxy": proxy, **env}  # for conda-forge
        if follow(command, output.extend, env=env, seconds=self.seconds):
            lines = list(filter(str.strip, output))
            errors = [line for line in lines if "error" in line.lower()] or lines or ["no output"]
            subject = self.subject or f"CUDA {self.cuda}"
            raise BuildError(f"fetching {subject} failed ({errors[-1].strip()})")
