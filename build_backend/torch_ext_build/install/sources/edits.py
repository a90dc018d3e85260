"""Applies a package's patches and its choice of kernels to our copy of its source."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.log import log
from ..._util.run import CommandResult, run
from ...spec.kernels import Kernels
from .kernels import keep_only
from .package import Package


def edited(
    package: Package, patches: Mapping[str, str], kernels: Kernels | None, scratch: Path
) -> Package:
    """Return a package with its edits. A fetched source is ours, and a folder is copied first."""
    if package.editable:
        raise BuildError(
            f"{package.name} has {'patches' if patches else '`kernels`'}, which go to a copy, and "
            "so it cannot be editable. Install it without -e, or remove the setting."
        )
    folder, digest, root = Path(tempfile.mkdtemp(dir=scratch)), package.digest, package.root
    if not package.top:
        root = _copy_among_neighbours(root, folder / "copy")
    for name, text in patches.items():
        if line := _line_after_hunk(text):
            raise BuildError(
                f"line {line} of the patch {name} lies beyond what any @@ line counts, so "
                "git would skip it. Make the patch again with `git diff`."
            )
        (file := folder / "patch").write_bytes(os.fsencode(text))
        level = ["-p0"] if re.search(r"(?m)^diff --git (.+) \1$", text) else []  # by --no-prefix
        if not (result := _apply(package.top or root, file, *level)).ok:
            is_there = _apply(package.top or root, file, *level, "--reverse", "--check").ok
            cause = "the source has it already. Remove it" if is_there else _cause(result, text)
            raise BuildError(f"the patch {name} does not apply to {package.name}: {cause}.")
        log(f"{package.name}: applied {name}", important=True)
    if kernels:
        keep_only(kernels, root, package.name)
    result_package = replace(package, root=root, patches=patches, kernels=kernels)
    result_package.digest = digest  # of the source as it was fetched
    return result_package


def _copy_among_neighbours(root: Path, top: Path) -> Path:
    """Copy a folder to its own path under `top`, with links to all that `..` would reach."""
    shutil.copytree(root, copy := top / root.relative_to("/"), symlinks=True, ignore=_not_copied)
    for parent in root.parents[:-1]:
        with contextlib.suppress(OSError):
            # Through .git, the build could change the user's repository.
            for path in (
                p for p in parent.iterdir() if p.name != ".git" and not root.is_relative_to(p)
            ):
                (top / path.relative_to("/")).symlink_to(path)
    return copy


def _not_copied(folder: str, names: list[str]) -> list[str]:
    """Return a folder's venvs, and the build folders that know their path or lie elsewhere."""
    markers = ("pyvenv.cfg", "CMakeCache.txt")
    paths = [Path(folder, name) for name in names]
    return [
        path.name
        for path in paths
        if any(os.path.exists(path / each) for each in markers)
        or (path.is_symlink() and re.fullmatch(r"_?build(-.*)?|dist", path.name))
    ]


def _line_after_hunk(patch: str) -> int:
    """Return the number of the first change that follows a hunk's end, or 0. Hand edits do that."""
    old = new = 0
    has_ended = False
    for number, line in enumerate(patch.split("\n"), 1):
        if old > 0 or new > 0:
            old, new = old - (line[:1] in " -"), new - (line[:1] in " +")
        elif counts := re.match(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@", line):
            old, new, has_ended = int(counts[1] or 1), int(counts[2] or 1), True
        elif has_ended and re.match(r"\+(?!\+\+ )|-(?!-- |- ?$)", line):
            return number
        elif line.startswith(("diff ", "--- ", "From ")) or line.rstrip() == "--":
            has_ended = False
    return 0


def _apply(root: Path, file: Path, *options: str) -> CommandResult:
    # Below the top of a repository, git would skip the patch's files, with status 0.
    environ = {**os.environ, "GIT_DIR": os.devnull, "LC_ALL": "C"}
    return run(["git", "-C", root, "apply", "--whitespace=nowarn", *options, file], env=environ)


def _cause(result: CommandResult, patch: str) -> str:
    """Return git's reason, with the file and the number of the hunk."""
    if not (failed := re.search(r"patch failed: (.+):(\d+)", result.errors)):
        cause = result.error_summary.removeprefix("error: ").partition(" (allow with")[0]
        return f"git says: {cause}. Make it with `git diff`, in the source's top folder"
    section = re.split(rf"(?m)^--- \S*{re.escape(failed[1])}\b", patch, maxsplit=1)[-1]
    starts = re.findall(r"(?m)^@@ -(\d+)", section)
    number = starts.index(failed[2]) + 1 if failed[2] in starts else 1
    return (
        f"hunk {number} of {failed[1]}, at line {failed[2]}, does not match. Make the patch again "
        "for this source, or ask for the version that it was made for"
    )
