"""Applies a package's patches to its source, with git."""

from __future__ import annotations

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
from .package import Package


def patched(package: Package, patches: Mapping[str, str], scratch: Path) -> Package:
    """Return a package with its patches. A fetched source is ours, and a folder is copied first."""
    if package.editable:
        raise BuildError(
            f"{package.name} has patches, which go to a copy, and so it cannot be editable. "
            "Install it without -e, or apply them to the folder and remove the setting."
        )
    folder, digest, root = Path(tempfile.mkdtemp(dir=scratch)), package.digest, package.root
    if not package.top:
        root = folder / root.name
        shutil.copytree(package.root, root, symlinks=True, ignore=_not_copied)
    for name, text in patches.items():
        (file := folder / "patch").write_bytes(os.fsencode(text))
        if not (result := _apply(package.top or root, file)).ok:
            is_there = _apply(package.top or root, file, "--reverse", "--check").ok
            cause = "the source has it already. Remove it" if is_there else _cause(result, text)
            raise BuildError(f"the patch {name} does not apply to {package.name}: {cause}.")
        log(f"{package.name}: applied {name}", important=True)
    result_package = replace(package, root=root, patches=patches)
    result_package.digest = digest  # of the source as it was fetched
    return result_package


def _not_copied(folder: str, names: list[str]) -> list[str]:
    """Return the venvs in a folder, and the build folders that remember their own path."""
    markers = ("pyvenv.cfg", "CMakeCache.txt")
    return [n for n in names if any(os.path.exists(f"{folder}/{n}/{each}") for each in markers)]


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
