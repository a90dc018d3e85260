"""Loads the build in a merged wheel that fits the running torch.

`torch-ext-build merge` copies this file into the wheel, with a call of `_install` at its end. Each
binary's own path holds a placeholder file, so that imports, `find_spec` and globs find it. The
import system and ctypes are patched to open the chosen build in place of a placeholder.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module, machinery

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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ROOT = os.path.dirname(os.path.abspath(__file__))
_chosen: dict[str, Any] = {}
_placeholders: dict[str, list[str]] = {}  # by their names up to the first dot


def label_of(stamp: dict[str, Any]) -> str:
    built, oldest = stamp["torch"], stamp.get("stable_abi")
    release = f"{oldest} and later" if oldest else built["version"]
    cuda = f"CUDA {built['cuda']}" if stamp["cuda"]["enabled"] else "no CUDA code"
    return f"torch {release} ({cuda})"


def best_fit(variants: list[dict[str, Any]], torch: dict[str, Any]) -> dict[str, Any] | None:
    """Return the variant to load: one with GPU code first, then the one nearest to this torch."""

    def rank(variant: dict[str, Any]) -> list[Any]:
        stamp = variant["stamp"]
        gpu = [stamp["cuda"]["enabled"], bool(stamp["torch"].get("hip")) == bool(torch["hip"])]
        return [*gpu, numbers(stamp.get("stable_abi") or torch["version"])]

    fitting = [each for each in variants if not incompatibility(each["stamp"], torch)]
    return max(fitting, key=rank, default=None)


def rejections(variants: list[dict[str, Any]], torch: dict[str, Any]) -> list[str]:
    """Return a line for each variant that does not fit this torch, with the reason."""
    found = ((each["stamp"], incompatibility(each["stamp"], torch)) for each in variants)
    return [f"{label_of(stamp)}: {reason[1]}" for stamp, reason in found if reason]


def _variant() -> dict[str, Any]:
    """Return the variant for the running torch, which is chosen on first use."""
    if not _chosen:
        torch, path = describe_torch(import_module("torch")), f"{_ROOT}/{__name__}.json"
        try:
            with open(path, "rb") as file:
                manifest = import_module("json").load(file)
        except (OSError, ValueError) as error:
            raise ImportError(f"cannot read {path} ({error}). Reinstall the package.") from None
        if not (found := best_fit(manifest["variants"], torch)):
            python = import_module("shlex").quote(f"torch.python={sys.executable}")
            raise ImportError(
                f"{manifest['project']} has no build for torch {torch['version']}. It has:\n"
                + "".join(f"  {line}\n" for line in rejections(manifest["variants"], torch))
                + "Install one of those torches, or build it for this one: "
                f"torch-ext-build repair -C {python}"
            )
        _chosen.update(found)
    return _chosen


def _stamp_of(folder: str) -> dict[str, Any]:
    """Return the chosen build's stamp for a guard, with the binaries' names as they are loaded."""
    variant = _variant()
    stamp = dict(variant["stamps"].get(folder, variant["stamp"]))
    names = {name: variant["files"].get(f"{folder}/{name}", name) for name in stamp["binaries"]}
    stamp["binaries"] = {os.path.basename(names[n]): own for n, own in stamp["binaries"].items()}
    return stamp


def _redirected(path: Any) -> str | None:
    """Return the file to open for `path`.

    For a placeholder that is the chosen build's copy, or None if the build has none. Any other path
    is returned unchanged.
    """
    folder, file = os.path.split(os.fsdecode(path))
    for name in _placeholders.get(file.partition(".")[0], ()):
        own = os.path.basename(name)
        # A glob may also have found another build's file, whose name is as long.
        beside = os.path.join(folder, own if len(own) == len(file) else file)
        if folder and os.path.exists(beside) and os.path.samefile(beside, f"{_ROOT}/{name}"):
            stored = _variant()["files"].get(name)
            return f"{_ROOT}/{stored}" if stored else None
    return os.fsdecode(path)


def _missing_message(path: Any) -> str:
    return f"{os.fsdecode(path)} is not part of the build for {label_of(_variant()['stamp'])}"


def _wrap_modules() -> None:
    create = machinery.ExtensionFileLoader.create_module

    def create_module(self: Any, spec: Any) -> Any:
        if (path := spec.origin and _redirected(spec.origin)) == spec.origin:
            return create(self, spec)
        if path is None:
            raise ModuleNotFoundError(_missing_message(spec.origin), name=spec.name)
        module = create(self, machinery.ModuleSpec(spec.name, spec.loader, origin=path))
        module.__file__ = spec.origin
        return module

    setattr(machinery.ExtensionFileLoader, "create_module", create_module)  # noqa: B010


def _wrap_libraries() -> None:
    library = import_module("ctypes").CDLL
    open_library = library.__init__

    def initialize(self: Any, name: Any, *arguments: Any, **options: Any) -> None:
        if name and (path := _redirected(name)) is None:
            raise OSError(_missing_message(name))
        open_library(
            self, path if name and path != os.fsdecode(name) else name, *arguments, **options
        )

    library.__init__ = initialize


def _hide_missing_modules() -> None:
    """Patch the import system not to find a module that the chosen build lacks."""
    find = machinery.FileFinder.find_spec

    def find_spec(self: Any, *arguments: Any, **options: Any) -> Any:
        spec = find(self, *arguments, **options)
        is_binary = spec and isinstance(spec.loader, machinery.ExtensionFileLoader)
        return None if spec and is_binary and _redirected(spec.origin) is None else spec

    setattr(machinery.FileFinder, "find_spec", find_spec)  # noqa: B010


def _install(names: list[str], *, some_lack: bool) -> None:
    for name in names:
        _placeholders.setdefault(os.path.basename(name).partition(".")[0], []).append(name)
    _wrap_modules()
    _wrap_libraries()
    if some_lack:
        _hide_missing_modules()


_install(['ops/_C.abi3.so'], some_lack=False)
