"""The stamp: the JSON file beside the guard, with a wheel's variant and how to rebuild it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict

from ..spec.build_spec import WheelCommand
from ..spec.plan import Plan
from ..spec.variant import Variant

STAMP_FORMAT = 1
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
        fields = {k: v for k, v in asdict(command).items() if v or k != "patches"}
        stamp |= {"rebuild": f'{_PIP_INSTALL} "$({wheel})"', "wheel_command": fields}
    return json.dumps(stamp, indent=2) + "\n"
