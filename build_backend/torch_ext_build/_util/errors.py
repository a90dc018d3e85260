"""Expected failures and how they reach the user."""

from __future__ import annotations

import functools
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class BuildError(Exception):
    """A failure that the user can cure. Its text gives the cause and the cure."""


def handle_build_errors(hook: Callable[P, R]) -> Callable[P, R]:
    """Turn a BuildError into one message and exit status 1. Bugs keep their traceback."""

    @functools.wraps(hook)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return hook(*args, **kwargs)
        except BuildError as error:
            sys.stdout.flush()
            raise SystemExit(f"torch-ext-build: error: {error}") from None

    return wrapper


def pip_install(*requirements: str, python: str | Path = sys.executable) -> str:
    return shlex.join([str(python), "-m", "pip", "install", *requirements])
