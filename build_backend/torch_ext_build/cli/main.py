"""The torch-ext-build command."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from .._util.errors import BuildError, expected_failures
from .._util.log import NullSink, Sink, log, logging_to
from . import cache, check, install, merge, plan, repair, run, toolkit, wheel, wheelhouse

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
_WITH_LISTS = ("wheel", "wheelhouse", "merge", "install", "check")  # of sources or files


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in torch.cuda=off")
    return key.strip(), value


def _version() -> str:
    found = importlib.metadata.distributions(name="torch-ext-build")
    return next((distribution.version for distribution in found), "(not installed)")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torch-ext-build", description="Build and check extensions for the installed torch."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (plan, wheel, wheelhouse, merge, install, repair, run, check, toolkit, cache):
        module.add_parser(commands)
    for command in commands.choices.values():
        command.add_argument(
            "-C",
            "--config-settings",
            "--config-setting",
            type=_setting,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="a setting, as for pip: torch.python=PATH, torch.archs=9.0, torch.cuda=off",
        )
        _add_verbosity(command, argparse.SUPPRESS)  # or it would undo one before the command
    _add_verbosity(parser, 0)
    argv = _with_joined_settings(argv)
    arguments, rest = parser.parse_known_args(argv)
    if not (rest and arguments.command in _WITH_LISTS):
        return parser.parse_args(argv)
    # As in pip, options may stand between the items. argparse allows that only without commands.
    start = argv.index(arguments.command) + 1
    parser.parse_args([*argv[:start], "item"])  # refuses unknown options before the command
    own = argparse.Namespace(command=arguments.command, verbosity=arguments.verbosity)
    return commands.choices[arguments.command].parse_intermixed_args(argv[start:], own)


def _with_joined_settings(argv: Sequence[str]) -> list[str]:
    """Join `-C --build-option=x`, which pip takes, and argparse would take for two options."""
    words: list[str] = []
    for word in argv:
        is_value = words[-1:] in (["-C"], ["--config-settings"], ["--config-setting"])
        if is_value and word.startswith("--") and "=" in word and "run" not in words:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _add_verbosity(parser: argparse.ArgumentParser, default: object) -> None:
    options = (("-v", "--verbose", 1, "show compiler output"), ("-q", "--quiet", -1, "only errors"))
    for short, long, level, text in options:
        parser.add_argument(
            short,
            long,
            action="store_const",
            dest="verbosity",
            const=level,
            default=default,
            help=text,
        )


def _config(pairs: Sequence[tuple[str, str]]) -> dict[str, str | list[str]]:
    """Return the -C settings by key. A repeated key gives a list, as in pip."""
    values: dict[str, list[str]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return {key: found if len(found) > 1 else found[0] for key, found in values.items()}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    arguments.config = _config(arguments.config_settings)
    try:
        with expected_failures(), logging_to(NullSink() if arguments.verbosity < 0 else Sink()):
            return int(arguments.run(arguments))
    except BuildError as error:
        log(f"error: {error}")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
