"""Applies overrides to a package's requirements. pip's process loads it too, so it stands alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _name_in(text: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text.strip())[0]).lower()


def overridden(
    owner: str, version: str, requirements: Iterable[str], rules: Mapping[str, Any]
) -> Iterator[str]:
    """Yield a package's requirements under the rules of `Overrides`. Each keeps its marker."""
    by_name = dict(rules["replacements"])
    for declared in rules["declared"].get(_name_in(owner), ()):
        if declared["version"] in ("", version):
            requirements = declared.get("requirements", requirements)
            by_name |= declared.get("replacements", {})
    for text in requirements:
        if (replacements := by_name.get(_name_in(text))) is None:
            yield text
            continue
        old_marker = re.split(r"\s;" if "@" in text else ";", text, maxsplit=1)[1:]
        for new, marker in replacements:
            markers = " and ".join(f"({each.strip()})" for each in (*old_marker, marker) if each)
            yield f"{new} ; {markers}" if markers else new
