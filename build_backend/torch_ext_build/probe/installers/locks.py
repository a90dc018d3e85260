"""Finds torch in lock files: helpers for all formats, and the reader of pylock.toml."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from ...spec.pyproject import marker_holds
from ..pins import Pin, file_name, parse_version, wheel_version
from .files import as_url, read_toml

Entry = Mapping[str, Any]


def torch_entries(lock: Path | None, key: str = "package") -> list[Entry]:
    entries = read_toml(lock).get(key)
    return [
        entry
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and entry.get("name") == "torch"
    ]


def locked_pin(entry: Entry, url: str | None = None) -> Pin:
    version = parse_version(entry.get("version")) or wheel_version(url or "")
    return Pin(version=version, url=url)


def url_of(file: Entry, folder: Path) -> str | None:
    """Return the URL of a table that has a `url`, or a `path` relative to the folder."""
    location = file.get("url") or file.get("path")
    return as_url(location, folder) if location else None


def best_wheel(wheels: Iterable[Entry], folder: Path) -> str | None:
    """Return the URL of the wheel that an installer would pick for this interpreter."""
    urls = filter(None, (url_of(wheel, folder) for wheel in wheels))
    by_tag = {
        tag: url
        for url in urls
        if wheel_version(url)
        for tag in parse_wheel_filename(file_name(url))[3]
    }
    return next((by_tag[tag] for tag in sys_tags() if tag in by_tag), None)


def pylock_pins(lock: Path) -> list[Pin]:
    """Return a pylock.toml's pins of torch. They have URLs, as there may be no index for them."""
    pins = []
    for entry in torch_entries(lock, "packages"):
        if marker_holds(entry.get("marker", "")):
            wheel = best_wheel(entry.get("wheels", []), lock.parent)
            pins.append(locked_pin(entry, wheel or url_of(entry.get("archive", {}), lock.parent)))
    return pins
