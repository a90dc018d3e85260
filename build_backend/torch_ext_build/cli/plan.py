"""`torch-ext-build plan`: shows each decision and its reason."""

from __future__ import annotations

import argparse
import json

from .._util.errors import BuildError
from ..builder.request import Request
from ..spec.report import as_json, describe


def run(arguments: argparse.Namespace) -> int:
    if not arguments.folder.is_dir():
        raise BuildError(f"{arguments.folder} is not a folder. Name a project's source folder.")
    plan = Request.from_command(arguments.config, arguments.folder.resolve()).plan()
    print(json.dumps(as_json(plan), indent=2) if arguments.json else describe(plan))
    return 0
