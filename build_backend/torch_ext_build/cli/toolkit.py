"""`torch-ext-build toolkit`: prints the toolkit view's path, and fetches a toolkit on request."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from .._util.cache import require_persistent_cache
from .._util.cache_prune import keep_while
from .._util.errors import BuildError
from ..builder.request import Request
from ..spec.facts import Sourced
from ..spec.planning import fetch_command


def run(arguments: argparse.Namespace) -> int:
    request = Request.from_command(arguments.config, Path.cwd())
    cache = require_persistent_cache(request.settings.cache_root, "the toolkit")
    if arguments.fetch:
        request.fetch_ccache(insist=True)
    # The toolkit does not depend on the architectures.
    settings = replace(request.settings, archs=Sourced("all", "the command"), min_arch=None)
    plan = replace(request, settings=settings).plan(fetch=arguments.fetch, exact=True, whole=True)
    if plan.cuda is None:
        command = f"\n  To fetch it now, run: {fetch_command(plan.target)}" * plan.lacks_toolkit
        raise BuildError(f"there is no toolkit: {plan.why_no_cuda}.{command}")
    keep_while(
        cache, plan.cuda.view, [plan.cuda.view, plan.cuda.toolkit.root]
    )  # the user has its path
    print(plan.cuda.view)
    return 0
