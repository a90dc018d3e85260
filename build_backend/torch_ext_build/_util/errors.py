"""Expected failures and how they reach the user."""

from __future__ import annotations

import contextlib
import functools
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from .redact import redact

P = ParamSpec("P")
R = TypeVar("R")

ERROR_PREFIX = "torch-ext-build: error: "


class BuildError(Exception):
    """A failure that the user can fix. Its message gives the cause and the remedy."""


class MissingCudaError(BuildError):
    """A failure that a CUDA toolkit would have prevented."""


@contextlib.contextmanager
def expected_failures() -> Iterator[None]:
    """Turn OSError into BuildError, and SIGTERM or SIGHUP into SystemExit.

    The exception unwinds the stack, which stops the compilers and removes temporary files.
    """

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second signal must not interrupt the clean-up
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    caught = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, stop)
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise BuildError(f"{error.strerror or error}{where}.") from None
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def handle_build_errors(hook: Callable[P, R]) -> Callable[P, R]:
    """Turn a BuildError into one message and exit status 1. Bugs keep their traceback."""

    @functools.wraps(hook)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with expected_failures():
                return hook(*args, **kwargs)
        except BuildError as error:
            sys.stdout.flush()
            raise SystemExit(ERROR_PREFIX + redact(str(error))) from None

    return wrapper


def pip_install(*requirements: str, python: str | Path = sys.executable) -> str:
    """Return the `pip install` command to suggest in a message."""
    return shlex.join([str(python), "-m", "pip", "install", *requirements])
