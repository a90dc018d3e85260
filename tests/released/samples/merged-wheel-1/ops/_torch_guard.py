"""Checks that the running torch is the one that the package was built for.

torch-ext-build copies this file into wheels as `_torch_guard.py`, and ends the copy with a call
of `_check_torch`. So it needs nothing but the standard library and torch.
Put `from . import _torch_guard` before the import of any compiled module.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import shlex
import sys
import warnings
from typing import Any

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def numbers(version: str | None) -> list[int]:
    """Return the integers in a version string."""
    return list(map(int, "".join(c if c.isdecimal() else " " for c in version or "").split()))


def describe_torch(torch: Any) -> dict[str, Any]:
    """Return the identity of an imported torch, in the stamp's format."""
    return {
        "version": str(torch.__version__),
        "git_version": getattr(torch.version, "git_version", None),
        "cxx11_abi": bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
    }


def is_development(torch: dict[str, Any]) -> bool:
    """Whether this torch is a nightly, a pre-release or a build from source."""
    return bool(torch["version"].partition("+")[0].partition(".post")[0].strip("0123456789."))


def commit_of(torch: dict[str, Any]) -> str:
    """Return a torch's git commit, or else its local version label.

    A torch that was built without git has its commit only in that label.
    """
    words = torch["version"].partition("+")[2].replace("git", "").split(".")
    hashes = (word for word in words if len(word) >= 7 and not word.strip("0123456789abcdef"))
    is_known = torch["git_version"] not in (None, "", "Unknown")
    return str(torch["git_version"]) if is_known else next(hashes, ".".join(words) or "unknown")


def incompatibility(stamp: dict[str, Any], torch: dict[str, Any]) -> tuple[str, str] | None:
    """Return the cause and an explanation if a package with this stamp cannot run on that torch."""
    built, release = stamp["torch"], numbers(torch["version"])[:2]
    if oldest := stamp.get("stable_abi"):
        if release < numbers(oldest):
            return "torch-version", f"it needs the stable interface of torch {oldest} or later"
    elif numbers(built["version"])[:2] != release:
        return "torch-version", "torch's C++ interface changes with every minor release"
    elif built["cxx11_abi"] != torch["cxx11_abi"]:
        was, now = built["cxx11_abi"], torch["cxx11_abi"]
        return "abi", f"_GLIBCXX_USE_CXX11_ABI was {was:d} and is now {now:d}"
    elif is_development(built) or is_development(torch):
        was, now = commit_of(built), commit_of(torch)
        is_other = built["version"].partition("+")[0] != torch["version"].partition("+")[0]
        if is_other or not (was.startswith(now) or now.startswith(was)):
            commits = f"commit {was}, now {now}"
            return "torch-version", f"a development build fits only itself ({commits})"
    if stamp["cuda"]["enabled"] and numbers(built["cuda"])[:1] != numbers(torch["cuda"])[:1]:
        had, has = (f"CUDA {t['cuda']}" if t["cuda"] else "no CUDA" for t in (built, torch))
        return "cuda", f"that torch had {had} and this one has {has}"
    return None


def runs_on(arch: str, gpu: list[int]) -> bool:
    """Whether code built for `arch`, such as "9.0a" or "8.0+PTX", runs on GPU [major, minor]."""
    built = numbers(arch)
    suffix = arch.removesuffix("+PTX")[-1]
    if suffix == "a":
        return gpu == built
    # Machine code runs within its major version. Plain PTX runs on anything newer.
    return gpu >= built and (gpu[0] == built[0] or (arch.endswith("+PTX") and suffix != "f"))

__all__ = ["check_device"]

STAMP_NAME = "_torch_stamp.json"


@functools.cache
def _stamp() -> Any:
    path = os.path.join(os.path.dirname(__file__), STAMP_NAME)
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except (OSError, ValueError) as error:
        raise ImportError(f"cannot read {path} ({error}). Reinstall the package.") from None


def _installed_source() -> list[str] | None:
    """Return pip's arguments for the source that this package was installed from, if known."""
    # Imported late: they are slow, and needed only for an error message.
    from importlib import metadata
    from urllib.parse import unquote, urlsplit

    try:
        record = metadata.distribution(_stamp()["project"]).read_text("direct_url.json")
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


def _rebuild_advice(archs: str | None = None) -> str:
    """Return the commands that rebuild the package in the way in which it was built."""
    python = shlex.quote(sys.executable)
    if command := _stamp().get("wheel_command"):  # its own backend cannot find torch
        source, settings = command["source"], {**command["settings"], "python": sys.executable}
        settings.update({"archs": archs} if archs else {})
        words = ["torch-ext-build", "wheel", source, *command["options"]]
        words += [
            word for key, value in settings.items() for word in ("-C", f"torch.{key}={value}")
        ]
        prefix, what = "", f'"$({shlex.join(words)})"'
        where = ", in its source folder" if source == "." else f", in the folder of {source}"
        where = "" if "==" in source or "://" in source else where
    else:
        source = _installed_source()
        prefix = f"TORCH_EXT_BUILD_ARCHS={shlex.quote(archs)} " if archs else ""
        what, where = shlex.join(source or ["."]), "" if source else ", in its source folder"
    return (
        f"Rebuild it{where}:\n"
        f"  {prefix}{python} -m pip install --no-cache-dir --force-reinstall --no-deps {what}\n"
        "or:\n"
        f"  {prefix}uv pip install --python {python} --no-cache --reinstall --no-deps {what}"
    )


def _device_error(cause: str, remedy: str) -> RuntimeError:
    error = RuntimeError(f"{cause}. {remedy}")
    vars(error).update(cause=cause, remedy=remedy)
    return error


def check_device(device: object = None) -> None:
    """Raise RuntimeError unless the package has code for this GPU (default: the current one).

    Each of its binaries that has been loaded must have some, as they may differ.
    The error has the two halves of its text as `cause` and `remedy`.
    """
    stamp = _stamp()
    name, cuda = stamp["project"], stamp["cuda"]
    if not cuda["enabled"]:
        raise _device_error(f"{name} was built without CUDA: {cuda['reason']}", _rebuild_advice())
    _require_code(name, cuda["archs"], device)
    with open("/proc/self/maps", "rb") as maps:
        loaded = os.fsdecode(maps.read())
    folder = os.path.realpath(os.path.dirname(__file__))
    for file, binary in stamp.get("binaries", {}).items():
        if f"{folder}/{file}\n" in loaded:
            _require_code(f"{name}'s {file}", binary["archs"], device)


def _require_code(name: str, archs: list[str], device: object) -> None:
    """Raise RuntimeError unless one of `archs` runs on the device."""
    torch = sys.modules["torch"]
    major, minor = torch.cuda.get_device_capability(device)
    # A binary that only calls CUDA's libraries has no device code, and runs on any GPU.
    if archs and not any(runs_on(arch, [major, minor]) for arch in archs):
        raise _device_error(
            f"{name} was built for GPU architectures {' '.join(archs)}, but "
            f"{torch.cuda.get_device_name(device)} is {major}.{minor}",
            _rebuild_advice(" ".join([*archs, f"{major}.{minor}"])),
        )


def _warn_about_gpus() -> None:
    """Warn of each visible GPU for which no binary of the package has code.

    One binary that fits is enough, as some packages load a different module for each generation.
    """
    for index in range(sys.modules["torch"].cuda.device_count()):
        try:
            _require_code(_stamp()["project"], _stamp()["cuda"]["archs"], index)
        except RuntimeError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _load_extension(name: str, path: str) -> dict[str, Any]:
    """Load the extension module at `path` in place of the shim package `name`.

    The shim exists only to run the check first. The module's attributes are returned, for a caller
    that has imported the shim by hand and still holds it.
    """
    if getattr(sys.modules.get(name), "__file__", None) != path:
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
        spec.has_location = True
        sys.modules.pop(name, None)  # Cython would take it for itself
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return vars(sys.modules[name])


def _check_torch() -> None:
    """Raise ImportError if the running torch does not fit the stamp."""
    torch, stamp = importlib.import_module("torch"), _stamp()
    running = describe_torch(torch)
    if found := incompatibility(stamp, running):
        python = shlex.quote(f"torch.python={sys.executable}")
        cure = f"To rebuild all that no longer fits, run: torch-ext-build repair -C {python}\n"
        is_too_old = found[0] == "torch-version" and "stable_abi" in stamp
        raise ImportError(
            f"{stamp['project']} was built for torch {stamp['torch']['version']}, but torch "
            f"{running['version']} is installed: {found[1]}. "
            + ("Upgrade torch." if is_too_old else cure + _rebuild_advice())
        )
    # Starting CUDA at import would break fork, so the GPUs are checked when torch starts it.
    if stamp["cuda"]["enabled"] and (when_cuda_starts := getattr(torch.cuda, "_lazy_call", None)):
        when_cuda_starts(_warn_about_gpus)


_stamp = functools.partial(importlib.import_module('_torch_variants_ops')._stamp_of, 'ops')
_check_torch()
