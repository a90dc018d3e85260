"""`torch-ext-build merge`: joins builds of one release for several torches into one wheel."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..builder.request import Request
from ..wheel.merge.writer import merge


def run(arguments: argparse.Namespace) -> int:
    Request.from_command(arguments.config, Path.cwd())  # which refuses a misspelt setting
    print(merge(arguments.wheels, arguments.output.absolute()))
    return 0
