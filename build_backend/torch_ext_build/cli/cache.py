"""`torch-ext-build cache`: shows and prunes the cache."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._util.cache import CACHE_FORMAT, own_folder
from .._util.cache_prune import USUAL_DAYS, prune, size_of
from .._util.errors import BuildError
from ..builder.request import Request


def run(arguments: argparse.Namespace) -> int:
    cache = own_folder(
        Request.from_command(arguments.config, Path.cwd()).settings.cache_root
    ).resolve()
    if arguments.days is not None and (arguments.action != "prune" or arguments.days < 0):
        raise BuildError("--days is for prune, and takes 0 or more, as in: cache prune --days 7")
    if arguments.action == "dir":
        print(cache.parent)
    elif arguments.action == "prune":
        count, size = prune(cache, USUAL_DAYS if arguments.days is None else arguments.days)
        print(f"removed {count} {'entry' if count == 1 else 'entries'} ({_megabytes(size)})")
    else:
        print(f"{'folder':<11}{cache.parent}\n{'format':<11}{CACHE_FORMAT}")
        counted = {
            "wheels": "*/[!.]*/*.whl",
            "toolkits": "[!.]*",
            "targets": "[!.]*",
            "headers": "*/*.gch",
            "logs": "*",
        }
        for name, pattern in counted.items():
            count = len(list((cache / name).glob(pattern)))
            print(f"{name:<11}{count} ({_megabytes(size_of(cache / name))})")
        print(f"{'total':<11}{_megabytes(size_of(cache))}")
    return 0


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
