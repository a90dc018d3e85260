"""The GPUs that the driver shows."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from .._util.errors import BuildError
from ..spec.archs import Arch, merge
from .interpreter import SCRIPTS, run_script


def visible_gpus(environ: Mapping[str, str]) -> tuple[tuple[Arch, ...], list[str]]:
    """Return the architectures of the visible GPUs, and a notice if the driver did not answer."""
    try:
        report = run_script(Path(sys.executable), SCRIPTS / "report_gpus.py", environ, seconds=60)
    except BuildError as error:
        return (), [f"could not ask the driver for GPUs: {error}"]
    return merge(Arch(major, minor) for major, minor in report["gpus"]), []
