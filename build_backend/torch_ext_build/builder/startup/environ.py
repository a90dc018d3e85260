"""Patches os.environ to track reads, supply fallback values, and wrap CC and CXX."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ...launcher.main import LAUNCHER_VARIABLE
from ...launcher.shim import compiler_words, write_shim
from .reads import note_listed, note_variable


def install(guesses: dict[str, str]) -> None:
    """Patch os.environ. `guesses` are fallback values for variables that the user has not set."""
    base: Any = type(os.environ)

    class Environ(base):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            """Return the value, or else our guess. `get` has no guess, so its default wins."""
            return guesses[name] if name in guesses and name not in self else self._real(name)

        def _real(self, name: str) -> Any:
            note_variable(name)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            return map(note_listed, super().__iter__())

        def get(self, name: str, default: Any = None) -> Any:
            try:
                return self._real(name)
            except KeyError:
                return default

        def __contains__(self, name: str) -> bool:
            return self.get(name) is not None

        def setdefault(self, name: str, default: str) -> Any:
            if name not in self:
                self[name] = default
            return self._real(name)

        def pop(self, name: str, *default: Any) -> Any:
            return default[0] if default and name not in self else super().pop(name)

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, _through_launcher(value) if name in ("CC", "CXX") else value)

    os.environ.__class__ = Environ


def _through_launcher(compiler: str) -> str:
    """Return a shim for a compiler that setup.py names by path, which bypasses those on PATH."""
    launcher = os.environ.get(LAUNCHER_VARIABLE, "")
    home = os.path.dirname(os.path.dirname(launcher))
    if not launcher or "/" not in compiler or os.path.dirname(launcher) in compiler:
        return compiler
    # Outside the folder of launchers, so that nvcc keeps it as the project's own -ccbin.
    return write_shim(os.path.join(home, "compilers"), launcher, compiler_words(compiler))
