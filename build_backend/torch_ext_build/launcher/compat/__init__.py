"""Compiles an old source again with what torch has removed, where that can be given back exactly.

A compile that succeeds by itself never gets here.
"""

from __future__ import annotations

import os
import re

from .. import compiling, journal, process
from ..invocation import Invocation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import Rules

_HERE = os.path.dirname(__file__)
# What each gives back, the error that asks for it, and its options.
_REMOVED = (
    (
        "tensor.type() in AT_DISPATCH",
        rb"error.*DeprecatedTypeProperties.*ScalarType",
        ("-include", f"{_HERE}/dispatch_on_type.h"),
    ),
    ("AT_CHECK", rb"error.*\bAT_CHECK\b", ("-DAT_CHECK=TORCH_CHECK",)),
    ("an empty THC/THC.h", rb"THC/THC\.h\W+(No such|file not)", (f"-I{_HERE}",)),
)


def retry(call: Invocation, rules: Rules, outcome: process.Outcome) -> process.Outcome:
    """Return the outcome of a failed compile with all that its errors ask for."""
    given: list[str] = []
    while outcome.status:
        text = re.sub(rb"\x1b\[[\d;]*[mK]", b"", outcome.messages)
        asked = {n: w for n, sign, w in _REMOVED if n not in given and re.search(sign, text)}
        if not asked:
            return outcome
        given += asked
        call = call.changed([], *(word for words in asked.values() for word in words))
        outcome = compiling.run(call, rules, None)
    lacks = f"which torch {rules['torch_version']} no longer has"
    journal.record("correction", *(f"supplied {name}, {lacks}" for name in given))
    return outcome
