"""The torch-ext-build command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._util.errors import BuildError
from .._util.log import log
from ..discover.frontend import this_process
from ..pipeline.request import Request
from ..planning.report import as_json, describe
from .check import check
from .wheel import build_wheel_from

EXIT_MISFIT = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in torch.cuda=off")
    return key.strip(), value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-ext-build", description="Build and check extensions for the installed torch."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    plan = commands.add_parser("plan", help="show each decision and its reason; build nothing")
    wheel = commands.add_parser("wheel", help="build an unmodified folder or sdist")
    audit = commands.add_parser("check", help="say whether binaries fit this torch, and why not")
    wheel.add_argument("source", type=Path, metavar="SOURCE", help="a project's folder or sdist")
    wheel.add_argument(
        "-o", "--output", type=Path, default=Path("dist"), metavar="DIR", help="default: dist"
    )
    wheel.add_argument(
        "--no-isolation", action="store_true", help="use the build tools that the target has"
    )
    audit.add_argument("paths", type=Path, nargs="*", metavar="PATH", help="wheel, .so or folder")
    audit.add_argument("--installed", action="store_true", help="check the whole environment")
    for command in (plan, audit):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (plan, wheel, audit):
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


def _run(arguments: argparse.Namespace) -> int:
    config = _config(arguments.config_settings)
    if arguments.command == "wheel":
        isolated = not arguments.no_isolation
        print(build_wheel_from(arguments.source, arguments.output, config, isolated=isolated))
        return 0
    request = replace(Request.load(config, Path.cwd(), this_process()), any_python=True)
    if arguments.command == "plan":
        plan = request.plan()
        print(json.dumps(as_json(plan), indent=2) if arguments.json else describe(plan))
        return 0
    if not (arguments.paths or arguments.installed):
        raise BuildError("nothing to check. Name wheels or .so files, or pass --installed.")
    fits = check(request, arguments.paths, installed=arguments.installed, as_json=arguments.json)
    return 0 if fits else EXIT_MISFIT


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parser().parse_args(argv))
    except BuildError as error:
        log(f"error: {error}")
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
