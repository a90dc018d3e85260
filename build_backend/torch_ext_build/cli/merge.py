"""`torch-ext-build merge`: joins builds of one release for several torches into one wheel."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..builder.request import Request
from ..wheel.merge.writer import merge


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("merge", help="join builds for several torches into one wheel")
    parser.add_argument("wheels", type=Path, nargs="+", metavar="WHEEL", help="merged ones too")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("dist"), metavar="DIR", help="default: dist"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    Request.from_command(arguments.config, Path.cwd())  # which refuses a misspelt setting
    print(merge(arguments.wheels, arguments.output.absolute()))
    return 0
