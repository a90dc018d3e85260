"""Finds in uv.lock the torch that a command installs on this machine."""

from __future__ import annotations

from pathlib import Path

from packaging.version import Version

from ...spec.pyproject import marker_holds, torch_requirements_among
from ..frontend import Frontend
from ..pins import Pin, parse_version
from .arguments import Arguments
from .files import local_path, read_toml
from .locks import Entry, best_wheel, locked_pin, torch_entries, url_of

_SELECTION = """
    --project --package --all-packages --extra --all-extras --no-extra --group --all-groups
    --no-group --only-group --no-default-groups --no-dev --only-dev --cache-dir --no-cache
    --config-file --no-config
"""


def uv_lock_pins(lock: Path, uv: Frontend, arguments: Arguments) -> list[Pin]:
    """Return the locked torches that the command's extras, groups and markers select."""
    entries = torch_entries(lock)
    if not entries:
        return []
    selected = _selected_versions(uv, arguments)
    has_source = "torch" in read_toml(lock.parent / "pyproject.toml", "tool", "uv", "sources")
    pins = []
    for entry in entries:
        # A torch from a path, a URL or git is exported without its version.
        if selected is None or "registry" not in entry.get("source", {}):
            applies = any(map(marker_holds, entry.get("resolution-markers", [""])))
        else:
            applies = parse_version(entry.get("version")) in selected
        if applies:
            pins.append(_pin(entry, lock.parent, has_source))
    return list({pin.version: pin for pin in pins}.values())


def _selected_versions(uv: Frontend, arguments: Arguments) -> list[Version | None] | None:
    """Return the torch versions that `uv export` lists for the command, or None if it fails."""
    options = arguments.only(_SELECTION.split())
    if arguments.words[0] == "add":  # it also syncs what it adds to
        options += [f"--extra={extra}" for extra in arguments.values("--optional")]
    output = uv.run("export", "--frozen", "--offline", "--no-hashes", "--color=never", *options)
    if output is None:
        return None
    found = torch_requirements_among(output[0].splitlines())
    return [parse_version(clause.version) for each in found for clause in each.specifier]


def _pin(entry: Entry, root: Path, has_source: bool) -> Pin:
    """Return the pin for a lock entry, with a URL if the default index would not have it.

    A build environment does not see the project's explicit indexes.
    """
    source, pin = entry.get("source", {}), locked_pin(entry)
    if "registry" not in source:
        return locked_pin(entry, url_of(source, root))
    if has_source or (pin.version and pin.version.local):
        wheel = best_wheel(entry.get("wheels", []), local_path(source["registry"], root))
        return locked_pin(entry, wheel)
    return pin
