"""Writes a folder's requirements.txt and pylock.toml. They hold no secret and no local path."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename

from ..._util.files import file_digest
from ..._util.run import run
from ...probe.tools import require_package
from ...spec.settings import TABLE
from ...spec.variant import identity
from ..outcome import Outcome
from ..sources.receipt import Receipt
from ..sources.source import Source
from ..workspace import Workspace

LOCK_FORMAT = 1  # of our own tables
NO_DEPS = "# Install with --no-deps: the packages' own requirements differ from this list.\n"


@dataclass(frozen=True)
class Listed:
    """One wheel of a folder."""

    name: str
    version: str
    file: str
    size: int
    sha256: str
    record: Mapping[str, Any]  # where it is from, and how it was built

    @classmethod
    def of(cls, wheel: Path, outcome: Outcome) -> Listed:
        name, version, *_ = parse_wheel_filename(wheel.name)
        record = {**_origin(outcome), **(_recipe(outcome.receipt) if outcome.receipt else {})}
        kept = {key: value for key, value in record.items() if value}
        return cls(name, str(version), wheel.name, wheel.stat().st_size, file_digest(wheel), kept)


def requirements_text(wheels: Sequence[Listed]) -> str:
    return "".join(f"{each.name}=={each.version} --hash=sha256:{each.sha256}\n" for each in wheels)


def lock_text(workspace: Workspace, wheels: Sequence[Listed]) -> str:
    require_package("tomli-w", "1.0")  # imported late: the other commands work without it
    import tomli_w

    torch = {key: value for key, value in identity(workspace.torch).items() if value is not None}
    packages = [
        {
            "name": each.name,
            "version": each.version,
            "wheels": [{"path": each.file, "size": each.size, "hashes": {"sha256": each.sha256}}],
            "tool": {TABLE: each.record},
        }
        for each in wheels
    ]
    return tomli_w.dumps(
        {
            "lock-version": "1.0",
            "created-by": TABLE,
            "requires-python": f"=={workspace.python.version.rpartition('.')[0]}.*",
            "tool": {TABLE: {"format": LOCK_FORMAT, "torch": torch}},
            "packages": packages,
        }
    )


def _origin(outcome: Outcome) -> dict[str, str]:
    origin, url = outcome.origin, outcome.origin.get("url", "")
    commit = origin.get("vcs_info", {}).get("commit_id", "")
    if "dir_info" in origin:
        commit = _commit_of(Source("", url=url).path or Path())
    place = url.rstrip("/").rpartition("/")[2] if url.startswith("file:") else url
    return {
        "source": "index" if outcome.source == "index" else place,
        "subdirectory": origin.get("subdirectory", ""),
        "commit": commit,
        "sdist-sha256": origin.get("archive_info", {}).get("hashes", {}).get("sha256", "")
        if outcome.receipt
        else "",
    }


def _commit_of(folder: Path) -> str:
    """Return the commit of a folder that git tracks, with -dirty if its files have changed."""
    git = ["git", "-C", str(folder)]
    if not run([*git, "ls-files"]).output:
        return ""
    commit = run([*git, "rev-parse", "--verify", "--quiet", "HEAD"]).output.strip()
    left_by_builds = [":!build", ":!*.egg-info/*", ":!*.pyc"]
    changes = run([*git, "status", "--porcelain", "-uall", "--", ".", *left_by_builds]).output
    return commit + "-dirty" * bool(commit and changes)


def _recipe(receipt: Receipt) -> dict[str, Any]:
    """Return how a wheel was built. Of a value that may hold a path or a secret, only its name."""
    recipe = receipt.recipe
    tables: dict[str, Mapping[str, object]] = {
        "settings": {**({"archs": receipt.archs} if receipt.archs else {}), **receipt.settings},
        "config-settings": recipe.backend_settings,
        "variables": recipe.variables,
    }
    paths = [key for table in tables.values() for key in table if "/" in str(table[key])]
    return {
        "built": True,
        "patches": [
            {"name": Path(name).name, "sha256": hashlib.sha256(os.fsencode(text)).hexdigest()}
            for name, text in recipe.patches.items()
        ],
        "kernels": recipe.kernels,
        "overrides": [line.partition(" @ ")[0] for line in recipe.overrides],
        "withheld": sorted({*paths, *recipe.withheld_settings, *recipe.withheld_variables}),
        **{
            name: {key: table[key] for key in sorted(table) if key not in paths}
            for name, table in tables.items()
        },
    }
