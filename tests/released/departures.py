"""Where a release's tests cannot be run as they are, and why.

The promise covers neither private names nor the wording of a message, and a corrected wrong
result is no break. Any other failure of an old test is one, and is mended in the product.
An edit is preferred to leaving a test out, since the rest of the test then still runs.
Each release that needs any has a file, such as departures_0_1_0.py.
"""

import importlib.util
from dataclasses import dataclass

PRIVATE = "private name"
CORRECTED = "corrected result"
WORDING = "wording"
SET_UP = "set-up"


@dataclass(frozen=True)
class LeftOut:
    tests: str  # The start of their pytest ids, after `tests/`.
    kind: str
    why: str


@dataclass(frozen=True)
class Edit:
    path: str  # Under `tests/`.
    pattern: str
    replacement: str
    kind: str
    why: str


def departures(release):
    """Returns the release's edits, and the start of each pytest id that is left out."""
    name = f"released.departures_{release.version.replace('.', '_')}"
    if importlib.util.find_spec(name) is None:
        return [], ()
    module = importlib.import_module(name)
    return module.EDITS, tuple(f"tests/{each.tests}" for each in module.LEFT_OUT)
