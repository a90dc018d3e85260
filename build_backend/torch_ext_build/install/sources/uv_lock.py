"""Asks uv for the content of a uv.lock, and reads from that file what uv does not export."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError, pip_install
from ..._util.run import CommandResult, run
from ...probe.installers.files import read_toml
from .source import Source, bare_url, split_git_url
from .uv_project import Selection, ref_of

_SECONDS = 300
_UPDATE = "Run `uv lock`, or set UV_FROZEN=1 to take it as it is."


def export(lock: Path, selection: Selection, member: str, *, everything: bool) -> str:
    """Return a lock as a pylock.toml. `everything` takes all extras and groups, if they agree."""
    command = ["export", "--frozen", "--format=pylock.toml", "--no-header"]
    command += [f"--package={member}"] * bool(member)
    if everything and (result := _uv(lock, *command, "--all-extras", "--all-groups")).ok:
        return result.output
    command += [f"--extra={name}" for name in selection.extras]
    result = _uv(lock, *command, *(f"--group={name}" for name in selection.groups))
    if not result.ok:
        cause = " ".join(result.errors.partition("error: ")[2].split()) or result.error_summary
        raise BuildError(f"uv cannot export {lock}: {cause}")
    return result.output


def require_current(lock: Path, python: Path) -> None:
    """Raise if uv would lock again. It gets no network and no cache, so it builds nothing."""
    if _is_frozen():
        return
    result = _uv(lock, "lock", "--check", "--no-cache", f"--python={python}")
    # uv cannot tell for a folder with a setup.py. That one's requirements are checked later.
    if not (result.ok or "Failed to generate package metadata" in result.errors):
        raise BuildError(
            f"{lock} is out of date: it does not match pyproject.toml or uv's settings. {_UPDATE}"
        )


def _is_frozen() -> bool:
    return os.environ.get("UV_FROZEN", "").lower() in ("1", "true", "yes", "on", "y", "t")


def _uv(lock: Path, *arguments: str) -> CommandResult:
    folders = [os.environ.get("PATH", ""), sysconfig.get_path("scripts")]
    if not (uv := shutil.which("uv", path=os.pathsep.join(folders))):
        raise BuildError(f"{lock} is read by uv, which is not installed. Run: {pip_install('uv')}")
    environ = {k: v for k, v in os.environ.items() if k not in ("UV_FROZEN", "UV_LOCKED")}
    options = ["--offline", "--no-python-downloads", "--color=never", f"--directory={lock.parent}"]
    return run([uv, *arguments, *options], env=environ, seconds=_SECONDS)


class Graph:
    """The dependencies between a lock's packages, for the versions that are selected."""

    def __init__(self, lock: Path, versions: Mapping[str, str], markers: Mapping[str, str]) -> None:
        entries, self._markers = read_toml(lock).get("package", []), dict(markers)
        self._entries = {
            entry["name"]: entry
            for entry in entries
            if versions.get(entry["name"]) in ("", entry.get("version"))
        }

    def needs(self, name: str, extra: str = "") -> list[Source]:
        """Return what a package needs, or what one of its extras adds."""
        entry = self._entries.get(name, {})
        optional = entry.get("optional-dependencies", {})
        return [
            Source(edge["name"], edge["name"], f"[{','.join(edge.get('extra', ()))}]")
            for edge in (optional.get(extra, []) if extra else entry.get("dependencies", []))
            if edge["name"] in self._entries and self._holds(edge.get("marker", ""))
        ]

    def _holds(self, marker: str) -> bool:
        # One about extras chooses between versions, which the export has done.
        return not marker or "extra" in marker or Marker(marker).evaluate(self._markers)

    def closure(self, roots: Iterable[Source]) -> set[str]:
        """Return the names of the roots, and of all that they need apart from torch's own needs."""
        found, seen = list(roots), {("torch", "")}
        for source in found:  # grows as it goes
            for extra in {"", *source.extra_names}:
                if (source.name, extra) not in seen:
                    seen.add((source.name, extra))
                    found += self.needs(source.name, extra)
        return {source.name for source in found}


def locked_names(lock: Path) -> set[str]:
    return {str(entry.get("name")) for entry in read_toml(lock).get("package", [])}


def locked_requirement(lock: Path, requirement: Requirement) -> str:
    """Return a requirement on a repository with the lock's commit, or "" if there is none."""
    url = requirement.url or ""
    repository, ref = split_git_url(url)
    entry = {"git": repository, **({"rev": ref} if ref else {})} if url.startswith("git+") else {}
    if (found := with_locked_commit(lock, canonicalize_name(requirement.name), entry)) is entry:
        return ""
    extras, fragment = ",".join(requirement.extras), "".join(url.partition("#")[1:])
    return f"{requirement.name}[{extras}] @ git+{repository}@{found['rev']}{fragment}"


def with_locked_commit(lock: Path, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Return a git entry of [tool.uv.sources] with the commit that the lock has for it, if any."""
    packages = read_toml(lock).get("package", []) if "git" in entry else []
    urls = [each.get("source", {}).get("git", "") for each in packages if each.get("name") == name]
    for parts in map(urlsplit, urls):
        locked = {key: values[0] for key, values in parse_qs(parts.query).items()}
        places = (parts._replace(query="").geturl(), str(entry["git"]).removeprefix("git+"))
        is_same = len({bare_url(url).removesuffix(".git").lower() for url in places}) == 1
        if parts.fragment and is_same and ref_of(locked) == ref_of(entry):
            return {**entry, "rev": parts.fragment}
    if urls:
        raise BuildError(f"{lock} is out of date: it has another source of {name}. Run `uv lock`.")
    return entry
