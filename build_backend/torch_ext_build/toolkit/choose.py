"""Chooses the toolkit of a build: the best one that is found and then proves to work."""

from __future__ import annotations

import os

from ..config.settings import Settings
from ..discover.cache import cache_folder, program_folder
from ..discover.compiler import host_compilers
from ..discover.cuda import ToolkitFinder
from ..model.facts import Facts, Toolkit
from .fetch import fetched_toolkits
from .proof import prove
from .view import make_view


def choose_toolkit(settings: Settings, facts: Facts) -> tuple[Toolkit | None, list[str]]:
    """Return a toolkit that works, else the one that best explains why none does, and notices."""
    python, torch, cache = facts.target.interpreter, facts.torch, cache_folder(settings)
    hosts = host_compilers(facts.compilers, os.environ)
    finder = ToolkitFinder(python, os.environ, hosts[0])
    if settings.cuda_home:
        found = [finder.named(settings.cuda_home)]
    else:
        found = finder.search(torch.cuda, fetched_toolkits(cache, torch.cuda))
    broken: list[Toolkit] = []
    for toolkit in found:
        shares_runtime = toolkit.major == torch.cuda_major
        if shares_runtime or settings.allow_cuda_mismatch.value:
            parent = program_folder(cache) / "views"
            view = make_view(toolkit, python if shares_runtime else None, parent)
            proved = prove(toolkit, view, hosts, torch.cxx_standard)
            if proved.problem is None:
                passed_over = [f"passed over {other.reason}: {other.problem}" for other in broken]
                if found[0].major != proved.major:
                    passed_over.append(
                        f"passed over {found[0].reason}: it is CUDA {found[0].version}"
                    )
                return proved, [*finder.notices, *passed_over]
            broken.append(proved)
    fetched = [toolkit for toolkit in broken if toolkit.is_fetched]
    return next(iter(fetched + broken + found), None), finder.notices
