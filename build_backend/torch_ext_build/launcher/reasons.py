"""Finds the line of a tool's output that says why it has failed."""

from __future__ import annotations

import re

TOOL_ERROR = re.compile(
    r"\S.*?(: (fatal |catastrophic )?error(?: #[\w-]+)?:|: undefined reference to|: cannot find -l"
    r"|: ERROR:|: (command )?not found$|Killed signal|died due to signal|: multiple definition of"
    r"|: relocation (truncated|overflow)|: (Fatal error|Error): "
    r"|: file in wrong format| is incompatible with \w+ output)"
    r"|(nvcc|ptxas|nvlink)\b.*\b(fatal|error) *:|ninja: error|CMake Error|ERROR: |Killed$"
    r"|.*(No space left on device|Disk quota exceeded)"
)
# These only repeat that some tool has failed.
SECONDARY_ERROR = re.compile(
    r"CalledProcessError|Error compiling objects|CompileError|LinkError|ld returned \d+ exit"
    r"|[Cc]ommand .*(failed|returned)|\*\*\* .* Error \d+|ninja: build stopped"
)
_LIKELY = re.compile(r"(?i)\b(fatal|error|cannot|can't|failed|denied|no such|not found)\b|\*\*\*")


def reason_in(lines: list[str]) -> str:
    """Return the first line that is an error, or that looks like one, or else the last."""
    own = [line.strip() for line in lines if line.strip() and not SECONDARY_ERROR.search(line)]
    errors = (line for line in own if TOOL_ERROR.match(line))
    likely = (line for line in own if _LIKELY.search(line) and "warning" not in line.lower())
    reason = next(errors, None) or next(likely, None) or "".join(own[-1:])
    # Before ld says that it cannot find a library, it may say why it has passed over one.
    library = "".join(re.findall(r"cannot find (-l[^\s:]+)", reason))
    return next((line for line in own if library and line.endswith(f"for {library}")), reason)
