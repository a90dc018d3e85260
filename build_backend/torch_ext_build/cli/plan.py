"""`torch-ext-build plan`: shows each decision and its reason."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ..pipeline.request import Request
from ..planning.report import as_json, describe


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("plan", help="show each decision and its reason; build nothing")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    plan = Request.from_command(arguments.config, Path.cwd()).plan()
    print(json.dumps(as_json(plan), indent=2) if arguments.json else describe(plan))
    return 0
