"""Expected failures and how they reach the user."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class BuildError(Exception):
    """A failure that the user can cure. Its text gives the cause and the cure."""


def say(text: str) -> None:
    print(f"torch-ext-build: {text}", file=sys.stderr, flush=True)


def one_message(hook: Callable[P, R]) -> Callable[P, R]:
    """Turn a BuildError into one message and exit status 1. Bugs keep their traceback."""

    @functools.wraps(hook)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return hook(*args, **kwargs)
        except BuildError as error:
            sys.stdout.flush()
            raise SystemExit(f"torch-ext-build: error: {error}") from None

    return wrapper
