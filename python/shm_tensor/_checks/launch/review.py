"""Lists the problems of a launch before any rank waits."""

import os
from collections.abc import Iterator, Mapping
from urllib.parse import urlparse

from .address import address_problems
from .place import Place, read_place
from .problems import Problem, Refusal


def launch_problems(environ: Mapping[str, str]) -> list[Problem]:
    """Returns the failures and warnings that a call with no arguments would get here."""
    try:
        place = read_place(environ)
    except Refusal as error:
        return [Problem("failure", error.cause, error.remedy)]
    problems = list(place.problems())
    if place.sizes and place.size > 1:
        problems += address_problems(place, "env://", environ)
    return [problem for problem in problems if problem.level != "hint"]


def review_call(place: Place, url: str, environ: Mapping[str, str]) -> Iterator[Problem]:
    """Yields the problems of a call with this init_method, which is empty if it has a store."""
    yield from place.problems()
    parts = urlparse(url)
    if not (place.ranks and place.sizes):
        unknown = [n for n, v in (("RANK", place.ranks), ("WORLD_SIZE", place.sizes)) if not v]
        remedy = "Start the script with torchrun, srun or mpirun, or pass rank and world_size"
        yield Problem("failure", f"no launcher has set {' or '.join(unknown)}", remedy)
    elif parts.scheme in ("env", "tcp"):
        yield from address_problems(place, url, environ)
    elif parts.scheme == "file" and not os.path.isdir(os.path.dirname(parts.path) or "."):
        cause = f"the folder of init_method's file {parts.path!r} does not exist"
        remedy = "Create it where all ranks see it, and write the method as file:///shared/dir/name"
        yield Problem("warning", cause, remedy)  # torch waits for it, and another rank may make it.
