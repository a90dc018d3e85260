"""Decides whether an installed distribution or a published wheel can be used as it is."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ..._util.files import file_digest
from ..._util.run import run
from ...builder.setup_py import BUILD_OPTION
from ...elf.contents import Binaries
from ...elf.reader import ElfError, SharedObject
from ...elf.symbols import TORCH_LIBRARY
from ...spec.archs import format_archs, named_archs, unsupported_gpus
from ...spec.environment import is_named, is_of_tools, requests_among
from ...spec.facts import release_of
from ...spec.packages import PackageSettings, builtin_package_settings
from ...spec.settings import (
    WHEEL_SETTINGS,
    Settings,
    backend_settings,
    chosen_settings,
    wheel_settings,
)
from ...spec.variant import Variant
from ...wheel.audit.findings import Finding, Verdict
from ...wheel.audit.policy import FOR_ONE_TORCH, generic_name
from ...wheel.merged import manifest_of, with_builds_for
from ..sources.installed import Installed
from ..sources.receipt import Receipt
from ..sources.source import Source, bare_url, split_git_url
from ..workspace import Workspace

# As in 2.8.3+cu12torch2.8 and 2.1.2+pt28cu128.
_LABEL = re.compile(r"\+.*?(?:torch(\d)\.?(\d+)|pt(\d)(\d+))")


def first_failure(verdicts: Iterable[Verdict]) -> tuple[str, Finding] | None:
    """Return the first fatal finding, if there is any, and one line that says it."""
    found = ((v.name, finding) for v in verdicts for finding in v.findings if finding.fatal)
    return next(((f"{name}: {each.message.rstrip('.')}", each) for name, each in found), None)


def without_alternatives(workspace: Workspace, files: Mapping[str, Path]) -> dict[str, Path]:
    """Return `files` without each set of per-torch builds of which one fits this torch."""
    files = with_builds_for(workspace.torch, files)
    kinds = {name: generic_name(name) for name in files if FOR_ONE_TORCH.search(name)}
    verdicts = workspace.auditor.audit({name: files[name] for name in kinds}, files.values())
    served = [kinds[verdict.name] for verdict in verdicts if verdict.fits]
    several = {kind for kind in served if list(kinds.values()).count(kind) > 1}
    return {name: path for name, path in files.items() if kinds.get(name) not in several}


def incompatibility(
    workspace: Workspace, files: Mapping[str, Path], version: str, receipt: Receipt | None = None
) -> str | None:
    """Return why these binaries cannot run on the target's torch, if they cannot."""
    torch = workspace.torch
    files = without_alternatives(workspace, files)
    verdicts = workspace.auditor.audit(files)
    if failure := first_failure(verdicts):
        return failure[0]
    # Symbols can resolve though layouts have changed, so the receipt and version count too.
    binaries = Binaries(files if verdicts else {})
    if not any(map(binaries.is_tied_to_torch, binaries.objects)):
        return None
    if receipt and (found := Variant(receipt.torch).incompatibility(torch)):
        return f"it was built for torch {receipt.torch['version']}: {found[1]}"
    if label := _LABEL.search(version):
        release = ".".join(filter(None, label.groups()))
        if release_of(release) != torch.release:
            return f"its version says that it was built for torch {release}"
    return None


def installed_incompatibility(workspace: Workspace, installed: Installed) -> str | None:
    """Return why an installed distribution cannot run on the target's torch, if it cannot."""
    receipt = installed.receipt
    if (receipt or installed.name in workspace.extensions) and (lost := installed.lost_binary):
        return f"{lost} is gone"
    # An editable's folder may since have been built for another environment.
    if receipt and receipt.torch_build == workspace.torch_build and not installed.is_editable:
        return None
    return incompatibility(workspace, installed.binaries, installed.version, receipt)


def missing_gpu_code(
    workspace: Workspace, files: Mapping[str, Path], receipt: Receipt | None = None
) -> str | None:
    """Return a reason if the binaries have GPU code, but none for a GPU that is wanted."""
    settings = workspace.request.settings
    # An image exports TORCH_CUDA_ARCH_LIST for every build, and few packages support all of it.
    asked = settings.archs if receipt or settings.archs_override_project else None
    wanted = named_archs(asked.value) if asked else list(workspace.gpus)
    if not wanted or (
        receipt and receipt.archs == (asked.value if asked else format_archs(wanted))
    ):
        return None
    binaries = Binaries(with_builds_for(workspace.torch, files))
    if not (receipt or any(map(binaries.uses_torch, binaries.objects))):
        return None
    built = binaries.variant(binaries.objects, workspace.torch).archs
    lacking = unsupported_gpus(built, wanted)
    if receipt and built and settings.archs_override_project:  # 9.0a and 9.0+PTX ask for more
        have = {*built, *(replace(arch, ptx=False) for arch in built)}
        lacking = lacking or [arch for arch in wanted if arch != arch.plain and arch not in have]
    return f"it has no code for GPU {format_archs(lacking)}" if lacking else None


def unfit(workspace: Workspace, installed: Installed) -> str | None:
    """Return why `install` must replace a distribution, even if nothing new is asked of it."""
    if not may_use_torch(workspace, installed):
        return None
    receipt, files, listed = (
        installed.receipt,
        installed.binaries,
        workspace.packages.get(installed.name),
    )
    reason = installed_incompatibility(workspace, installed)
    if reason := reason or missing_gpu_code(workspace, files, receipt):
        return f"the installed one does not fit ({reason})"
    if listed and listed.source and listed.compiled and not (files or receipt):
        return "the installed one has no compiled module"
    return None


def may_use_torch(workspace: Workspace, installed: Installed) -> bool:
    is_known = installed.receipt or installed.name in workspace.packages
    uses_torch = any(needed.name.lower() == "torch" for needed in installed.requirements)
    is_likely = is_known or uses_torch or _is_extension(installed)
    return bool(is_likely) and installed.name not in workspace.protected


def _is_extension(installed: Installed) -> bool:
    """Whether it links torch. Only library names are read, as reading all symbols is slow."""
    for path in installed.binaries.values():
        with contextlib.suppress(ElfError):
            if manifest_of(path) or any(map(TORCH_LIBRARY.fullmatch, SharedObject(path).needed)):
                return True
    return False


def changed_request(workspace: Workspace, installed: Installed) -> str | None:
    """Return a reason if a setting or variable now given differs from the installed build's.

    One that is left out asks for no change. The patches and the kernels must be the same.
    """
    patches = list(workspace.patches_of(installed.name).values())
    if installed.name in workspace.protected:
        return None
    if patches != list(installed.recipe.patches.values()):
        return "the installed one was built with other patches"
    if str(workspace.kernels_of(installed.name) or "") != installed.recipe.kernels:
        return "the installed one has other kernels"
    if installed.recipe.kernel_rule not in ({}, workspace.kernel_rule_of(installed.name)):
        return "the installed one was built with another kernel-rule"
    if not (receipt := installed.receipt):
        return None
    settings, before = chosen_settings(workspace.request.settings), receipt.recipe
    built_with = {**wheel_settings(Settings()), **receipt.settings}
    changed = [
        key
        for key in WHEEL_SETTINGS
        if key in settings and key not in ("archs", "audit") and installed.binaries
        if settings[key] != built_with.get(key)
    ]
    variables, options = workspace.declared_by_user(installed.name)
    given = {**({BUILD_OPTION: options} if options else {}), **backend_settings(workspace.config)}
    changed += [key for key, value in given.items() if before.backend_settings.get(key) != value]
    listed = workspace.packages.get(installed.name, PackageSettings()).variables_for(cuda=True)
    for name, value in sorted(
        requests_among({**variables, **workspace.environ}, [*receipt.named, *listed]).items()
    ):
        was_set = name in before.variables or name in before.withheld_variables
        # A change to our own table, in a new release, is no request of the user's.
        is_ours = listed.get(name) == value and name not in variables
        counts = name in listed or is_of_tools(name) or is_named(name, receipt.named)
        is_asked = was_set or (counts and value and not is_ours)
        if is_asked and not receipt.was_built_with(workspace.cache, name, value):
            changed.append(name)
    return f"the installed one was built with another {', '.join(changed[:3])}" if changed else None


def is_listed_release(installed: Installed) -> bool:
    """Whether it is a release of a package in our own table, and not someone's own build."""
    label = installed.version.partition("+")[2]
    is_release = re.fullmatch(r"((cu|torch|pt|rocm)[\d.]+|cxx11abi(true|false))*", label.lower())
    return installed.name in builtin_package_settings() and bool(is_release)


def unknown_origin(installed: Installed) -> str | None:
    """Return why an index's package of this name may be someone else's, if it may.

    No installer records the index. A receipt has the sdist's digest, which is compared later.
    """
    if (installed.receipt and installed.receipt.source) or is_listed_release(installed):
        return None
    wanted = f"{installed.name}=={installed.version.partition('+')[0]}"
    return (
        f"nothing records where {installed.name} {installed.version} came from, and an index's "
        f"package of that name may be someone else's. Name its source, or if your index has the "
        f"right one, run: torch-ext-build install {wanted}"
    )


def is_from(installed: Installed, source: Source) -> bool:
    """Whether a distribution was installed from this source's location, at any revision."""
    origin = installed.origin
    if source.path and source.path.is_dir() and "dir_info" in origin:
        return installed.folder == source.path
    is_same = bare_url(origin.get("url", "")) == bare_url(source.url)
    return is_same and origin.get("subdirectory", "") == source.subdirectory


def is_current(installed: Installed, source: Source) -> bool:
    """Whether a distribution is known to match this source as it is now. Nothing is downloaded.

    Nothing is known of a folder: only its build system can tell.
    """
    origin = installed.origin
    if not is_from(installed, source):
        return False
    if source.url.startswith("git+"):
        commit = origin.get("vcs_info", {}).get("commit_id", "")
        repository, ref = split_git_url(source.url)
        if re.fullmatch("[0-9a-f]{7,64}", ref) and commit.startswith(ref):
            return True
        return bool(commit) and commit == _commit_of(repository, ref or "HEAD")
    archive = origin.get("archive_info", {})
    known = {*archive.get("hashes", {}).values(), archive.get("hash", "").partition("=")[2]}
    if source.path:
        return source.path.is_file() and file_digest(source.path) in known
    # A branch's archive changes under its URL.
    is_fixed = ".whl" in source.url and not re.search(r"[#&](sha\d+|md5)=", source.url)
    return is_fixed or any(digest and digest in source.url for digest in known)


def _commit_of(repository: str, ref: str) -> str | None:
    """Return the commit that a remote branch or tag points to, from `git ls-remote`."""
    environ = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    listed = run(["git", "ls-remote", "--", repository, ref, f"{ref}^{{}}"], env=environ).output
    commits = {name: commit for commit, name in map(str.split, listed.splitlines())}
    # In pip's order.
    names = (f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", ref)
    return next((commits[name] for name in names if name in commits), None)
