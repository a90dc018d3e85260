"""Prints text that may come from a damaged file."""

import sys
from typing import TextIO


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Prints one line, with escapes for control characters and for what the stream cannot hold."""
    stream = stream or sys.stdout
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def print_error(error: Exception) -> None:
    print_line(f"shm-tensor: {error}", sys.stderr)
