"""The torch-ext-build command."""

from __future__ import annotations

import argparse
import importlib.metadata
from collections.abc import Sequence

from .._util.errors import BuildError, expected_failures
from .._util.log import log
from . import check, plan, run, toolkit, wheel

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in torch.cuda=off")
    return key.strip(), value


def _version() -> str:
    found = importlib.metadata.distributions(name="torch-ext-build")
    return next((distribution.version for distribution in found), "(not installed)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-ext-build", description="Build and check extensions for the installed torch."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (plan, wheel, run, check, toolkit):
        module.add_parser(commands)
    for command in commands.choices.values():
        command.add_argument(
            "-C",
            "--config-settings",
            type=_setting,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="a setting, as for pip: torch.python=PATH, torch.archs=9.0, torch.cuda=off",
        )
    return parser


def _config(pairs: Sequence[tuple[str, str]]) -> dict[str, str | list[str]]:
    """As pip does, turn a repeated key into a list."""
    values: dict[str, list[str]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return {key: found if len(found) > 1 else found[0] for key, found in values.items()}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    arguments.config = _config(arguments.config_settings)
    try:
        with expected_failures():
            return int(arguments.run(arguments))
    except BuildError as error:
        log(f"error: {error}")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
