"""Runs the command that the arguments name. Each is the function `run` of its own module."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from .._util.errors import BuildError, expected_failures
from .._util.log import NullSink, Sink, log, logging_to
from .parser import parse

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with expected_failures(), logging_to(NullSink() if arguments.verbosity < 0 else Sink()):
            return int(importlib.import_module(f"{__package__}.{arguments.command}").run(arguments))
    except BuildError as error:
        log(f"error: {error}")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
