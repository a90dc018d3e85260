"""Expected failures and how they reach the user."""

from __future__ import annotations

import contextlib
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path


class BuildError(Exception):
    """A failure that the user can fix. Its message gives the cause and the remedy."""

    missing_module = ""  # a module that the project's build could not import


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


def pip_install(*requirements: str, python: str | Path = sys.executable) -> str:
    """Return the `pip install` command to suggest in a message."""
    return shlex.join([str(python), "-m", "pip", "install", *requirements])
