"""Version numbers."""

from __future__ import annotations

import re


def release_of(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
