"""Messages to the user."""

from __future__ import annotations

import sys


def log(text: str) -> None:
    print(f"torch-ext-build: {text}", file=sys.stderr, flush=True)
