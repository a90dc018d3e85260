"""Finds a wheel's URL on a package index, for a lock file that has only the wheel's name."""

from __future__ import annotations

import html
import http.client
import re
import urllib.request
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urljoin

from ..pins import file_name
from .locks import best_wheel

_SECONDS = 30
_LARGEST_PAGE_BYTES = 50_000_000


def find_torch_wheel(index: str, names: Collection[str]) -> str | None:
    """Return the URL of the best of these wheels, or None if the index does not give one."""
    try:
        with urllib.request.urlopen(f"{index.rstrip('/')}/torch/", timeout=_SECONDS) as response:
            page, base = response.read(_LARGEST_PAGE_BYTES).decode(errors="replace"), response.url
        links = re.findall(r"""href=["']([^"']+)""", page)
        urls = [urljoin(base, html.unescape(link)).partition("#")[0] for link in links]
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return best_wheel(({"url": url} for url in urls if file_name(url) in names), Path())
