"""The stamp: the JSON file beside the guard, with a wheel's variant and how to rebuild it."""

from __future__ import annotations

import contextlib
import itertools
import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..payload.guard import STAMP_NAME
from ..spec.build_spec import WheelCommand
from ..spec.plan import Plan
from ..spec.variant import Variant
from .merged import Manifest, ManifestError, manifest_of

STAMP_FORMAT = 1
# What reading a damaged stamp may raise.
DAMAGED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_OPTIONAL = ("patches", "kernels")
_PIP_INSTALL = "pip install --no-cache-dir --force-reinstall --no-deps"


def stamp_text(
    project: str,
    variant: Variant,
    binaries: Mapping[str, Variant],
    plan: Plan,
    command: WheelCommand | None,
) -> str:
    """Return a stamp. A variant that uses nothing of CUDA is tied to no CUDA version."""
    reason = plan.why_no_cuda or "the project has no CUDA code"
    stamp = {
        "format": STAMP_FORMAT,
        "project": project,
        "torch": variant.torch,
        **({"stable_abi": variant.stable_abi} if variant.stable_abi else {}),
        **({"uses_hip": True} if variant.uses_hip else {}),
        "cuda": {
            "enabled": variant.uses_cuda,
            "reason": None if variant.uses_cuda else reason,
            "archs": list(map(str, variant.archs)),
            "toolkit": plan.cuda.toolkit.version if plan.cuda and variant.uses_cuda else None,
        },
        "binaries": {name: {"archs": list(map(str, own.archs))} for name, own in binaries.items()},
        "rebuild": f"{_PIP_INSTALL} .",
    }
    if command:
        options = (word for k, v in command.settings.items() for word in ("-C", f"torch.{k}={v}"))
        wheel = shlex.join(["torch-ext-build", "wheel", command.source, *command.options, *options])
        fields = {k: v for k, v in asdict(command).items() if v or k not in _OPTIONAL}
        stamp |= {"rebuild": f'{_PIP_INSTALL} "$({wheel})"', "wheel_command": fields}
    return json.dumps(stamp, indent=2) + "\n"


def kernels_in(stamp: Mapping[str, Any]) -> str:
    """Return the `kernels` that a stamp records, or "" if the build has them all."""
    return str(stamp.get("wheel_command", {}).get("kernels", ""))


def kernels_of(binary: Path) -> str:
    """Return the `kernels` in the stamp of a binary, or of a merged wheel's placeholder."""
    with contextlib.suppress(ManifestError):
        if manifest := manifest_of(binary):
            return kernels_in(Manifest.read(manifest).variants[0]["stamp"])
    # Beside it, in the package that stands in for a top-level module, or else in the metadata.
    places = [binary.parent, binary.with_name(binary.name.partition(".")[0])]
    records = (folder for top in binary.parents for folder in top.glob("*.dist-info"))
    for path in (place / STAMP_NAME for place in itertools.chain(places, records)):
        with contextlib.suppress(*DAMAGED):
            if binary.name in (stamp := json.loads(path.read_bytes()))["binaries"]:
                return kernels_in(stamp)
    return ""
