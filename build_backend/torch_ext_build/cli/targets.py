"""The options by which `wheel` and `wheelhouse` name a target and a platform."""

from __future__ import annotations

import argparse
import platform
from dataclasses import replace

from .._util.errors import BuildError
from .._util.log import warn
from ..builder.request import Request
from ..install.progress import Progress
from ..install.sources.wanted import Wanted
from ..install.targets import TargetChoice, make_target, without_other_torch
from ..install.workspace import Workspace
from ..probe.torch import read_torch
from ..spec.manylinux import parse_platform
from ..spec.settings import given_settings
from ..toolkit.sysroot import OVERRULED


def choices_of(arguments: argparse.Namespace) -> list[TargetChoice]:
    """Return each pair of a torch and a Python that is asked for, after checking the options."""
    if arguments.platform is not None:
        arguments.platform = parse_platform(arguments.platform)
    torches, pythons = (
        [word for text in texts for word in text.replace(",", " ").split() or [text]]
        for texts in (arguments.torch, arguments.python_version)
    )
    if pythons and not torches:
        raise BuildError("--python-version needs the torch too, as in: --torch 2.8.0")
    if torches and "python" in given_settings(arguments.config):
        raise BuildError("--torch and -C torch.python both name the target. Leave one out.")
    pairs = (TargetChoice.parse(torch, python) for torch in torches for python in pythons or [None])
    return list(dict.fromkeys(pairs))


def for_target(
    arguments: argparse.Namespace, choice: TargetChoice, request: Request, wanted: Wanted
) -> Request:
    """Return the request for a target that we make. `wanted` has the user's indexes."""
    request = replace(request, environ=without_other_torch(request.environ))
    progress = Progress(request.settings.cache_root, arguments.verbosity, shows_plans=False)
    with progress.shown(), progress.task(f"torch-{choice.torch}", "preparing", is_brief=True):
        python = make_target(choice, request, wanted)
    # PyPI's torch for Arm had no CUDA up to 2.9, and a build for it would leave the kernels out.
    expects_cuda = request.settings.archs or platform.machine() == "aarch64"
    if expects_cuda and request.settings.cuda.value != "off" and "+" not in choice.torch:
        torch = read_torch(next(python.parents[1].glob("lib/*/site-packages/torch")))
        if not (torch.cuda or torch.hip):
            raise BuildError(
                f"the torch {torch.version} that your indexes have for {platform.machine()} has no "
                f"CUDA. Name a CUDA build, as in --torch {choice.torch}+cu129, and its index with "
                "--extra-index-url. To build for the CPU alone, pass -C torch.cuda=off."
            )
    config = {**request.config, "torch.python": str(python)}
    return Request.from_command(config, request.project, request.environ)


def use_platform(workspace: Workspace) -> None:
    """Make the workspace's builds use the compilers for --platform."""
    if named := [name for name in OVERRULED if workspace.environ.get(name)]:
        warn(f"--platform brings its own compilers, so the builds do not get {', '.join(named)}")
    workspace.sysroot = workspace.request.fetcher_of(workspace.environ).sysroot()
    workspace.environ = workspace.sysroot.environ(workspace.environ, workspace.cache)
