"""Importing this module imports torch and checks that it is the one the package was built for.

Written by torch-ext-build, which the installed package does not need. Put
`from . import _torch_guard` before the import of any compiled module.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import warnings
from typing import Any

import torch

__all__ = ["check_device"]

with open(os.path.join(os.path.dirname(__file__), "_torch_stamp.json"), encoding="utf-8") as _file:
    _STAMP: dict[str, Any] = json.load(_file)


def _numbers(version: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version or "")]


def _is_development(version: str) -> bool:
    return re.fullmatch(r"[\d.]+(\.post\d+)?", version.partition("+")[0]) is None


def _difference() -> str | None:
    built, version = _STAMP["torch"], str(torch.__version__)
    if _numbers(built["version"])[:2] != _numbers(version)[:2]:
        return "torch's C++ interface changes with every minor release"
    abi = bool(torch._C._GLIBCXX_USE_CXX11_ABI)
    if built["cxx11_abi"] != abi:
        return f"_GLIBCXX_USE_CXX11_ABI was {int(built['cxx11_abi'])} and is now {int(abi)}"
    if _is_development(built["version"]) or _is_development(version):
        commit = getattr(torch.version, "git_version", None)
        same_number = built["version"].partition("+")[0] == version.partition("+")[0]
        if not same_number or built["git_version"] != commit:
            return f"a development build fits only itself (commit {built['git_version']})"
    cuda = torch.version.cuda
    if _STAMP["cuda"]["enabled"] and _numbers(built["cuda"])[:1] != _numbers(cuda)[:1]:
        return f"that torch had CUDA {built['cuda'] or 'off'} and this one has CUDA {cuda or 'off'}"
    return None


def _installed_source() -> list[str] | None:
    """The installer's arguments for the source that this package came from, if it is known."""
    from importlib import metadata
    from urllib.parse import unquote, urlsplit

    try:
        record = metadata.distribution(_STAMP["project"]).read_text("direct_url.json")
        origin = json.loads(record or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    url = origin.get("url")
    # Never the bare name, which on an index may be someone else's package.
    if url is None or urlsplit(url).path.endswith(".whl"):
        return None
    if "dir_info" in origin:
        folder = os.path.join(unquote(urlsplit(url).path), origin.get("subdirectory", ""))
        return [*(["-e"] if origin["dir_info"].get("editable") else []), os.path.normpath(folder)]
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    return [f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url]


def _rebuild_advice(prefix: str = "") -> str:
    source = _installed_source()
    python, what = shlex.quote(sys.executable), shlex.join(source or ["."])
    return (
        f"Rebuild it{'' if source else ', in its source folder'}:\n"
        f"  {prefix}{python} -m pip install --no-cache-dir --force-reinstall --no-deps {what}\n"
        "or:\n"
        f"  {prefix}uv pip install --python {python} --no-cache --reinstall --no-deps {what}"
    )


def _runs_on(arch: str, gpu: list[int]) -> bool:
    built = _numbers(arch)
    suffix = arch.removesuffix("+PTX")[-1]
    if suffix == "a":
        return gpu == built
    # Machine code runs within its major version. Plain PTX runs on anything newer.
    return gpu >= built and (gpu[0] == built[0] or (arch.endswith("+PTX") and suffix != "f"))


def check_device(device: torch.device | str | int | None = None) -> None:
    """Raise RuntimeError unless the package has code for this GPU (default: the current one)."""
    name, cuda = _STAMP["project"], _STAMP["cuda"]
    if not cuda["enabled"]:
        raise RuntimeError(f"{name} was built without CUDA: {cuda['reason']}. {_rebuild_advice()}")
    major, minor = torch.cuda.get_device_capability(device)
    if not any(_runs_on(arch, [major, minor]) for arch in cuda["archs"]):
        wanted = shlex.quote(" ".join([*cuda["archs"], f"{major}.{minor}"]))
        raise RuntimeError(
            f"{name} was built for GPU architectures {' '.join(cuda['archs'])}, but "
            f"{torch.cuda.get_device_name(device)} is {major}.{minor}. "
            + _rebuild_advice(f"TORCH_EXT_BUILD_ARCHS={wanted} ")
        )


def _warn_about_gpus() -> None:
    for index in range(torch.cuda.device_count()):
        try:
            check_device(index)
        except RuntimeError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


if (_why := _difference()) is not None:
    raise ImportError(
        f"{_STAMP['project']} was built for torch {_STAMP['torch']['version']}, but torch "
        f"{torch.__version__} is installed: {_why}. {_rebuild_advice()}"
    )

# Starting CUDA at import would break fork, so the GPUs are looked at when torch starts it.
if _STAMP["cuda"]["enabled"] and (_when_cuda_starts := getattr(torch.cuda, "_lazy_call", None)):
    _when_cuda_starts(_warn_about_gpus)
