"""`torch-ext-build settings`: lists every setting."""

from __future__ import annotations

import argparse
import textwrap

from ..spec.settings import CONFIG_PREFIX, DECLARATIONS, ENV_PREFIX, TABLE


def run(arguments: argparse.Namespace) -> int:
    for key, declared in DECLARATIONS.items():
        text = "{meaning}. Default: {default}.".format(**declared.metadata).replace("`", "")
        print(textwrap.fill(text, 100, initial_indent=f"{key:21}", subsequent_indent=" " * 21))
    print(
        f"\nGive one as -C {CONFIG_PREFIX}KEY=VALUE, as the variable {ENV_PREFIX}KEY, or in "
        f"pyproject.toml under\n[tool.{TABLE}]. The first of these wins."
    )
    return 0
