"""Runs in the target interpreter: reports its marker variables and its wheel tags."""

import json

from packaging.markers import default_environment
from packaging.tags import sys_tags

if __name__ == "__main__":
    report = {"markers": default_environment(), "tags": list(map(str, sys_tags()))}
    print("\ntorch-ext-build:" + json.dumps(report))
