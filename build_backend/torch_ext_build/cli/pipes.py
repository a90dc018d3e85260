"""Saves the pipes given with -r and -c. A file is read by pip's process, once for each target."""

from __future__ import annotations

import argparse
import contextlib
import os
import select
import time
from collections.abc import Iterator
from pathlib import Path

from .._util.errors import BuildError
from .._util.files import scratch_folder

_SECONDS = 300
_LARGEST = 64 << 20


@contextlib.contextmanager
def pipes_as_files(arguments: argparse.Namespace) -> Iterator[None]:
    """Put a saved copy in place of each argument that only this process can read, or only once."""
    with contextlib.ExitStack() as stack:
        for option in ("requirement", "constraint"):
            for index, name in enumerate(names := getattr(arguments, option, [])):
                is_descriptor = os.path.realpath(Path(name).parent) == f"/proc/{os.getpid()}/fd"
                if is_descriptor or name == "/dev/stdin" or Path(name).is_fifo():
                    if not (data := _read(name)) and option == "requirement":
                        raise BuildError(f"{name} gave nothing. Check the command that feeds it.")
                    (copy := stack.enter_context(scratch_folder()) / "piped.txt").write_bytes(data)
                    names[index] = str(copy)
        yield


def _read(name: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _SECONDS
    # A plain open would wait for a writer with no deadline.
    with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not (block := pipe.read(1 << 16)):
                return bytes(data)
            data += block
            if len(data) > _LARGEST or time.monotonic() > deadline:
                break
    raise BuildError(f"{name} has not ended within {_SECONDS} s and 64 MiB. Name a saved file.")
