"""The command line. It imports nothing of a build's, so that --help answers at once."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .._util.cache_prune import USUAL_DAYS

_PROGRAM = "torch-ext-build"
_WITH_LISTS = ("wheel", "wheelhouse", "merge", "install", "check")  # of sources or files
INDEX_OPTIONS = (
    ("-i", "--index-url"),
    ("--extra-index-url",),
    ("-f", "--find-links"),
    ("--trusted-host",),
)
# Each command's summary, and its examples.
_COMMANDS = {
    "install": (
        "build and install packages, keeping this torch",
        "--archs H100 causal-conv1d mamba-ssm",
        "-r uv.lock --dry-run",
        "-e .",
    ),
    "repair": ("rebuild what no longer fits this torch", "--dry-run", "--yes"),
    "wheel": ("build wheels of unmodified projects", ".", "flash-attn==2.8.3 --archs 9.0 -o dist"),
    "wheelhouse": (
        "build a stack's wheels for each target",
        "-r uv.lock --torch 2.8.0 --torch 2.14.1 --archs 9.0 -o house",
    ),
    "merge": ("join builds for several torches into one wheel", "dist/*/*.whl -o merged"),
    "check": ("say whether binaries fit this torch, and why not", "--installed", "dist/*.whl"),
    "run": ("run a script, make or pip, with its compiles corrected", "-- python train.py"),
    "plan": ("show each decision and its reason; build nothing", "", "--archs B200 --json"),
    "toolkit": ("print a CUDA_HOME that fits this torch", "--fetch"),
    "cache": ("show or prune the cache", "info", "prune --days 7"),
    "settings": ("list every setting, with its meaning and its default", ""),
}
_SETTINGS = f"Give a setting as -C torch.KEY=VALUE. `{_PROGRAM} settings` lists them."


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        import importlib.metadata  # which is slow

        found = importlib.metadata.distributions(name=_PROGRAM)
        print(_PROGRAM, next((each.version for each in found), "(not installed)"))
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the arguments. `config` has the settings, where a repeated key gives a list."""
    first = [f"{name} {_COMMANDS[name][1]}" for name in ("install", "wheel", "check")]
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Build and check extensions for the installed torch.",
        epilog=_epilog([*first, "install --help"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    _add_verbosity(parser, 0)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, *examples) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_epilog([f"{name} {example}" for example in examples]),
            formatter_class=parser.formatter_class,
        )
        _add_own_options(name, command)
        _add_settings(command)
        _add_verbosity(command, argparse.SUPPRESS)  # or it would undo one before the command
    words = _with_joined_settings(argv)
    arguments, rest = parser.parse_known_args(words)
    if rest and arguments.command in _WITH_LISTS:
        # As in pip, options may stand between items. argparse allows that only without commands.
        start = words.index(arguments.command) + 1
        parser.parse_args([*words[:start], "item"])  # refuses unknown options before the command
        own = argparse.Namespace(command=arguments.command, verbosity=arguments.verbosity)
        arguments = commands.choices[arguments.command].parse_intermixed_args(words[start:], own)
    elif rest:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(rest)}")
    if arguments.archs and (problem := _problem_with_archs(arguments)):
        commands.choices[arguments.command].error(problem)
    values: dict[str, list[str]] = {}
    for key, value in arguments.config_settings:
        values.setdefault(key, []).append(value)
    if arguments.archs:
        values["torch.archs"] = [" ".join([*values.get("torch.archs", ()), *arguments.archs])]
    arguments.config = {key: found if found[1:] else found[0] for key, found in values.items()}
    return arguments


def _problem_with_archs(arguments: argparse.Namespace) -> str:
    from ..spec.archs import named_archs

    if not all(map(str.strip, arguments.archs)):  # as from a variable that is unset
        return "--archs is empty. Name your GPUs, as in --archs H100"
    items = [*getattr(arguments, "sources", ()), str(getattr(arguments, "folder", ""))]
    strays = [item for item in items if named_archs(item) and not Path(item).exists()]
    return f"join the GPUs with commas: --archs {','.join(arguments.archs + strays)}" * bool(strays)


def _epilog(examples: Sequence[str]) -> str:
    lines = "\n".join(f"{_PROGRAM} {example}".rstrip() for example in examples)
    return f"examples:\n{textwrap.indent(lines, '  ')}\n\n{_SETTINGS}"


def _add_own_options(name: str, parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def switch(*names: str, text: str) -> None:
        add(*names, action="store_true", help=text)

    def repeated(*names: str, metavar: str, text: str) -> None:
        add(*names, action="append", default=[], metavar=metavar, help=text)

    if name in ("install", "wheel", "wheelhouse"):
        add("sources", nargs="*", metavar="SOURCE", help="a folder, sdist, name==version or URL")
        text = "requirements, pyproject.toml, uv.lock or pylock.toml"
        repeated("-r", "--requirement", metavar="FILE", text=text)
        repeated("-c", "--constraint", metavar="FILE", text="a constraints file")
        repeated("--extra", metavar="NAME", text="an extra of the lock or the project")
        repeated("--group", metavar="NAME", text="a dependency group of the lock or the project")
        repeated("--no-install-package", metavar="NAME", text="a package to leave out")
        for names in INDEX_OPTIONS:
            repeated(*names, metavar="URL", text="as for pip")
        for option in ("--no-deps", "--no-index", "--pre", "--no-cache-dir"):
            switch(option, text="as for pip")
        switch("--rebuild", text="build the sources even if installed or cached")
    if name in ("install", "wheel", "wheelhouse", "repair"):
        text = "replaces every requirement on that package, torch's own too"
        repeated("--override", metavar="REQUIREMENT", text=text)
        switch("--no-isolation", "--no-build-isolation", text="use the target's build tools")
    if name in ("wheel", "wheelhouse"):
        repeated("--torch", metavar="VERSION", text="build for this torch, fetched into the cache")
        repeated("--python-version", metavar="VERSION", text="with --torch, build for this Python")
        add("--platform", metavar="TAG", help="build portable wheels: manylinux_2_28")
    if name in ("wheel", "merge"):
        add("-o", "--output", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    if name in ("install", "repair"):
        switch("--dry-run", text="only show what would be done")
    if name in ("plan", "check", "wheelhouse"):
        switch("--json", text="print JSON")
    match name:
        case "install":
            repeated("-e", "--editable", metavar="FOLDER", text="install in place")
        case "repair":
            switch("-y", "--yes", text="do not ask")
        case "wheelhouse":
            add("-o", "--output", type=Path, required=True, metavar="DIR", help="for the folders")
            parser.set_defaults(editable=[])
        case "merge":
            add("wheels", type=Path, nargs="+", metavar="WHEEL", help="merged ones too")
        case "check":
            add("paths", type=Path, nargs="*", metavar="PATH", help="wheel, .so or folder")
            switch("--installed", text="check the whole environment")
        case "run":
            parser.usage = "%(prog)s [-h] [-C KEY=VALUE] -- COMMAND [ARGUMENT ...]"
            add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
        case "plan":
            add("folder", type=Path, nargs="?", default=Path(), metavar="FOLDER", help="a project")
        case "toolkit":
            switch("--fetch", text="first fetch torch's own nvcc, missing headers, and ccache")
        case "cache":
            add("action", choices=("dir", "info", "prune"))
            text = f"prune what has not been used for N days (default: {USUAL_DAYS}; 0 for all)"
            add("--days", type=int, metavar="N", help=text)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--archs",
        action="append",
        metavar="GPUS",
        help="the GPUs to build for, as in 9.0, H100, '8.0 9.0+PTX' or native: -C torch.archs",
    )
    parser.add_argument(
        *("-C", "--config-settings", "--config-setting"),
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, as for pip: torch.python=PATH, torch.jobs=4, torch.cuda=off",
    )


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in torch.cuda=off")
    return key.strip(), value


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
