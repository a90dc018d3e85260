"""Shims: scripts that stand in for a compiler, and hand its arguments to the launcher."""

from __future__ import annotations

import hashlib
import os
import shlex

from . import LAUNCHER_VARIABLE, NESTED_VARIABLE
from .files import read_text, write_atomically

COMPILER_CACHES = ("ccache", "sccache")


def compiler_words(text: str) -> list[str]:
    """Split the value of CC or CXX, and leave out a compiler cache, which the launcher calls."""
    words = [text] if os.path.isfile(text) else shlex.split(text)
    return [word for word in words if os.path.basename(word) not in COMPILER_CACHES] or words


def shim_text(launcher: str, words: list[str]) -> str:
    """Return the script of a shim for the compiler in `words`.

    It prefers the running build's launcher to `launcher`, because CMake caches the paths of old
    shims.
    """
    folder = f'"${{{LAUNCHER_VARIABLE}:-{launcher}}}"'
    call = f'{shlex.join(words)} "$@"'
    bypass = f'[ -z "${NESTED_VARIABLE}" ] || exec {call}'
    return f"#!/bin/sh\n{bypass}\nset -- {len(words)} {call}\n. {folder}/launch\n"


def write_shim(parent: str, launcher: str, words: list[str]) -> str:
    """Write a shim into a folder of its own under `parent`, and return its path."""
    text = shim_text(launcher, words)
    folder = os.path.join(parent, hashlib.sha256(os.fsencode(text)).hexdigest()[:16])
    path = os.path.join(folder, shim_name(words))
    if read_text(path) != text:
        os.makedirs(folder, exist_ok=True)
        write_atomically(path, text, 0o755)
    return path


def shim_name(words: list[str]) -> str:
    """Return a shim's file name: its compiler's, as build systems tell gcc from clang by name."""
    names = [os.path.basename(word) for word in reversed(words) if word[:1] != "-"]
    name = next((n for n in names if any(part in n for part in ("cc", "++", "clang"))), "cc")
    return "".join(letter for letter in name if letter.isalnum() or letter in "+-._")
