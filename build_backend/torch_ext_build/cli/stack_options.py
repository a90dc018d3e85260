"""What `wheel`, `install` and `repair` share: their options and their workspace."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from .._util.cache import cache_folder
from .._util.errors import BuildError
from ..builder.request import Request
from ..builder.workers import build_folder
from ..install.progress import Progress
from ..install.sources.requirements_file import read_file
from ..install.sources.source import parse_source
from ..install.sources.uv_project import Selection
from ..install.sources.wanted import Wanted
from ..install.workspace import Workspace
from ..probe.installers.files import as_url
from ..spec.packages import load_package_settings
from ..spec.pyproject import TARGET_VERSION, Project
from ..spec.settings import CONFIG_PREFIX, chosen_settings

_INDEX_OPTIONS = (
    ("-i", "--index-url"),
    ("--extra-index-url",),
    ("-f", "--find-links"),
    ("--trusted-host",),
)


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help="a folder, an sdist, name==version or a URL"
    )
    for names, metavar, text in (
        (("-r", "--requirement"), "FILE", "requirements, pyproject.toml, uv.lock or pylock.toml"),
        (("-c", "--constraint"), "FILE", "a constraints file"),
        (("--extra",), "NAME", "an extra of the lock or the project"),
        (("--group",), "NAME", "a dependency group of the lock or the project"),
        (("--no-install-package",), "NAME", "a package to leave out"),
        *((names, "URL", "as for pip") for names in _INDEX_OPTIONS),
    ):
        parser.add_argument(*names, action="append", default=[], metavar=metavar, help=text)
    for name in ("--no-deps", "--no-index", "--pre", "--no-cache-dir"):
        parser.add_argument(name, action="store_true", help="as for pip")
    parser.add_argument(
        "--rebuild", action="store_true", help="build the sources even if installed or cached"
    )


def add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="replaces every requirement on that package, torch's own too",
    )
    parser.add_argument(
        "--no-isolation",
        "--no-build-isolation",
        action="store_true",
        help="use the build tools that the target has",
    )


def use_targets_markers(request: Request) -> None:
    """Make requirements' markers count for the target's Python, and not for the command's."""
    with contextlib.suppress(BuildError):  # what needs the target will say so
        TARGET_VERSION.set(request.locator.target.interpreter.version)


def read_sources(arguments: argparse.Namespace, project: Project, names: Collection[str]) -> Wanted:
    """Return what is asked for. `names` are the bare words that stand for packages."""
    wanted = Wanted(
        [parse_source(text, names=names) for text in arguments.sources],
        overrides=arguments.override,
        resolver_options=["--pre"] * arguments.pre,
        selection=Selection(_names(arguments.extra), _names(arguments.group)),
        left_out={*_names(arguments.no_install_package)},
        no_deps=arguments.no_deps,
    )
    wanted.typed = list(wanted.sources)
    for option in (names[-1] for names in _INDEX_OPTIONS):
        for value in getattr(arguments, option[2:].replace("-", "_")):
            is_place = option == "--find-links"
            wanted.index_options.append((option, as_url(value, Path()) if is_place else value))
    wanted.index_options += [("--no-index", "1")] * arguments.no_index
    for name in arguments.requirement:
        read_file(wanted, name)
    for name in arguments.constraint:
        read_file(wanted, name, constraints=True)
    wanted.follow(project)
    return wanted


def _names(texts: Sequence[str]) -> list[str]:
    return [canonicalize_name(name.strip()) for text in texts for name in text.split(",")]


@contextlib.contextmanager
def open_workspace(
    arguments: argparse.Namespace, request: Request, wanted: Wanted, *, for_wheel: bool = False
) -> Iterator[Workspace]:
    """Yield a command's workspace.

    For `install` and `repair`, the request's settings hold for every package. With `for_wheel`,
    each project's own settings do.
    """
    config = dict(arguments.config)
    if not for_wheel:
        config |= {CONFIG_PREFIX + k: v for k, v in chosen_settings(request.settings).items()}
        config["torch.python"] = str(request.locator.target.interpreter.executable)
    packages = load_package_settings(*reversed(wanted.projects))
    logs = cache_folder(request.settings.cache_root) / "logs"
    progress = Progress(logs, arguments.verbosity, shows_plans=for_wheel)
    with build_folder(request.settings) as scratch, progress.shown():
        isolated, no_cache = not arguments.no_isolation, getattr(arguments, "no_cache_dir", False)
        yield Workspace(
            request,
            config,
            {**request.environ, **({"PIP_NO_CACHE_DIR": "1"} if no_cache else {})},
            packages,
            progress,
            scratch,
            isolated,
            extensions={name for name in packages if packages[name].is_extension},
            rebuilds=getattr(arguments, "rebuild", False),
            installs=not for_wheel,
        )
