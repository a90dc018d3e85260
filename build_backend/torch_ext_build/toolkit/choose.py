"""Chooses a build's CUDA toolkit: the best one found that passes a test compile."""

from __future__ import annotations

from collections.abc import Mapping

from .._util.cache import program_folder
from ..probe.compiler import host_compilers
from ..probe.cuda import ToolkitFinder
from ..spec.facts import Facts, Toolkit
from ..spec.settings import Settings
from .fetch import fetched_parts, fetched_toolkits
from .verify import verify_toolkit
from .view import make_view


def choose_toolkit(
    settings: Settings, facts: Facts, environ: Mapping[str, str]
) -> tuple[Toolkit | None, list[str]]:
    """Return the best working toolkit, and notices about those that were passed over.

    If none works, the one whose problem is the most useful to report is returned, if there is any.
    """
    python, torch, cache = facts.target.interpreter, facts.torch, settings.cache_root
    hosts = host_compilers(facts.compilers, environ)
    finder = ToolkitFinder(python, environ, hosts[0])
    if settings.cuda_home:
        found = [finder.named(settings.cuda_home)]
    else:
        found = finder.search(torch.cuda, fetched_toolkits(cache, torch.cuda))
    broken: list[Toolkit] = []
    for toolkit in found:
        shares_runtime = toolkit.major == torch.cuda_major
        if shares_runtime or settings.allow_cuda_mismatch.value:
            parent = program_folder(cache) / "views"
            parts = fetched_parts(cache, torch.cuda)
            view = make_view(toolkit, facts if shares_runtime else None, parts, parent)
            tested = verify_toolkit(toolkit, view, hosts, torch.cxx_standard, environ)
            if tested.problem is None:
                passed_over = [f"passed over {other.reason}: {other.problem}" for other in broken]
                if found[0].major != tested.major:
                    passed_over.append(
                        f"passed over {found[0].reason}: it is CUDA {found[0].version}"
                    )
                return tested, [*finder.notices, *passed_over]
            broken.append(tested)
    fetched = [toolkit for toolkit in broken if toolkit.is_fetched]
    return next(iter(fetched + broken + found), None), finder.notices
