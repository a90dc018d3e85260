"""Looks up the cure for another tool's error in known_errors.toml."""

from __future__ import annotations

import re
from pathlib import Path

from .pyproject import parse_toml

_ABSENT = r"\W+(No such file|file not found)"
CUDA_FILE = (
    r"\b(cuda\w*|cu(blas|dnn|sparse|rand|solver|fft)\w*|nccl|nvrtc|nvml|nvToolsExt|driver_types"
    rf"|vector_types|(crt|nv|nvtx3|cub|thrust|cuda)/[\w/]+)(\.c?u?h\w*)?{_ABSENT}"
    r"|cannot find -l(cud|cubl|cusp|cura|cuso|cuff|nccl|nv)"
)


def cure_for(error: str, stage: str, /, **fields: object) -> str:
    """Return the cure of the first entry that matches, or "" for an unknown error."""
    for entry in parse_toml(Path(__file__).with_suffix(".toml").read_text("utf-8"))["error"]:
        if entry.get("stage", "build") == stage and all(map(fields.get, entry.get("when", ()))):
            pattern = entry["pattern"].replace("<absent>", _ABSENT)
            if found := re.search(pattern.replace("<cuda-file>", CUDA_FILE), error):
                return str(entry["cure"].format(**fields, **found.groupdict("")))
    return ""
