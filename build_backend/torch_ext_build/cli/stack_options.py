"""What `wheel`, `install` and `repair` share: their options and their workspace."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from .._util.cache import cache_folder
from .._util.files import scratch_folder
from ..builder.request import Request
from ..install.progress import Progress
from ..install.sources.indexes import index_variables
from ..install.sources.requirements_file import Wanted
from ..install.sources.source import parse_source
from ..install.workspace import Workspace
from ..spec.packages import load_package_settings
from ..spec.pyproject import Project
from ..spec.settings import CONFIG_PREFIX, chosen_settings


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help="a folder, an sdist, name==version or a URL"
    )
    parser.add_argument(
        "-r",
        "--requirement",
        action="append",
        default=[],
        metavar="FILE",
        help="a requirements file, or a pyproject.toml",
    )
    parser.add_argument(
        "--rebuild", action="store_true", help="build the sources even if installed or cached"
    )


def add_isolation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-isolation", action="store_true", help="use the build tools that the target has"
    )


def read_sources(arguments: argparse.Namespace, project: Project, names: Collection[str]) -> Wanted:
    """Return what is asked for. `names` are the bare words that stand for packages."""
    wanted = Wanted([parse_source(text, names=names) for text in arguments.sources])
    for name in arguments.requirement:
        wanted.read(name)
    wanted.projects.append(project)
    return wanted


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
    with scratch_folder() as scratch, progress.shown():
        isolated = not arguments.no_isolation
        yield Workspace(
            request,
            config,
            request.environ,
            packages,
            progress,
            scratch,
            isolated,
            extensions={*packages},
            rebuilds=getattr(arguments, "rebuild", False),
            installs=not for_wheel,
        )


def add_indexes(workspace: Workspace, wanted: Wanted) -> None:
    """Give the workspace pip's index variables for uv's settings and the requirements files."""
    prefix = Path(workspace.python.executable).parents[1]
    variables = index_variables(wanted.projects[0], prefix, wanted.index_options)
    workspace.environ = {**workspace.environ, **variables}
