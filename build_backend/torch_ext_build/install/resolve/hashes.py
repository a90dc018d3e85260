"""Checks requirement hashes when some sources have none, as in the output of `uv export`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..sources.source import Source
from .candidate import Candidate
from .pip_errors import ResolveError

_HASH = re.compile(r"--hash[= ]+\w+:(\w+)")


def resolve_with_hashes(
    resolve: Callable[..., list[Candidate]], sources: Sequence[Source], options: Sequence[str]
) -> list[Candidate]:
    """Resolve, and check the hashes of those sources that have any.

    Given one hash, pip demands them for everything, which folders and repositories cannot have. So
    pip first checks the hashed sources alone, and the full resolution is then compared with them.
    """
    hashed = [source for source in sources if _HASH.search(source.options)]
    has_others = any(source.url and source not in hashed for source in sources)
    if not (hashed and has_others) or "--require-hashes" in options:
        return resolve(sources, options=options)
    resolve(hashed, options=[*options, "--no-deps"])  # pip checks these before any code runs
    plain = {replace(s, options=_HASH.sub("", s.options).strip()): s for s in sources}
    try:
        candidates = resolve(list(plain), options=options)
    except ResolveError as error:
        error.source = error.source and plain[error.source]
        raise
    for each in candidates:
        own = [source for source in hashed if source.name == each.name]
        if own and not any(each.sha256 in _HASH.findall(source.options) for source in own):
            raise ResolveError(f"{each.url} has none of the hashes that are listed.", own[0])
    return candidates
