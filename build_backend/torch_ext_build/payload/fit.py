"""Compatibility rules: of a stamp with a torch, and of device code with a GPU.

This file is inlined into the guard and into a merged wheel's loader, so it imports nothing.
"""

from __future__ import annotations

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
    if stamp.get("uses_hip") and numbers(built["hip"])[:1] != numbers(torch["hip"])[:1]:
        had, has = (f"ROCm {t['hip']}" if t["hip"] else "no ROCm" for t in (built, torch))
        return "hip", f"that torch had {had} and this one has {has}"
    return None


def runs_on(arch: str, gpu: list[int]) -> bool:
    """Whether code built for `arch`, such as "9.0a" or "8.0+PTX", runs on GPU [major, minor]."""
    built = numbers(arch)
    suffix = arch.removesuffix("+PTX")[-1]
    if suffix == "a":
        return gpu == built
    # Machine code runs within its major version. Plain PTX runs on anything newer.
    return gpu >= built and (gpu[0] == built[0] or (arch.endswith("+PTX") and suffix != "f"))
