"""Writes the table in docs/reference.md from the declarations in spec/settings.py."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "build_backend"))

from torch_ext_build.spec.settings import DECLARATIONS  # noqa: E402

HEADER = "| Key | Meaning | Default |\n|---|---|---|\n"


def table() -> str:
    row = "| `{0}` | {meaning} | {default} |\n"
    rows = (row.format(key, **declared.metadata) for key, declared in DECLARATIONS.items())
    return HEADER + "".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, nargs="?", default=ROOT / "docs/reference.md")
    parser.add_argument("--check", action="store_true", help="only fail if the table is stale")
    arguments = parser.parse_args()
    old = arguments.page.read_text(encoding="utf-8")
    new, count = re.subn(rf"{re.escape(HEADER)}(\|.*\n)*", lambda _: table(), old)
    if count != 1:
        sys.exit(f"{arguments.page} must have one table that starts with:\n{HEADER}")
    if not arguments.check:
        arguments.page.write_text(new, encoding="utf-8")
    elif new != old:
        sys.exit(f"{arguments.page} is out of date. Run: python tools/settings_table.py")


if __name__ == "__main__":
    main()
